"""`reach explore`: the tokens that prompts can make a model say after a state."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Literal

import pyarrow as pa
from pydantic import Field

from pipeline.analysis.charts import Chart, Lines
from pipeline.analysis.rows import ARM, Database, Row, arm_namer
from pipeline.core.errors import InputError, PairError
from pipeline.core.settings import setting
from pipeline.engine.requests import Steps
from pipeline.search.prompts import AllowedTokens
from pipeline.search.state import SearchState
from pipeline.settings.study import USUAL_LENGTHS, Job, Lengths
from pipeline.workflows.probes.base import Probe, ProbeTask
from pipeline.workflows.probes.reachable_set import AnyNewToken, Thompson, Uniform

if TYPE_CHECKING:
    from pipeline.models.source import ModelInfo


class Explore(Probe):
    """Map the tokens that prompts can make a model say after a state."""

    method: Literal["auto", "random"] = setting("auto", "auto (the default), or random prompts.")
    lengths: Lengths = setting(USUAL_LENGTHS, "Prompt lengths. Default: 1,2,3,4,6,8,10.")
    budget: Annotated[int, Field(ge=2)] = setting(5000, "For each state. Default: 5000.")

    table = "explore"
    title = "Reachable sets"
    text_column = "state"
    columns = pa.schema(
        {
            "state_ids": pa.list_(pa.int32()),
            "token": pa.string(),
            "token_id": pa.int32(),
            "k": pa.int32(),
            "prompt": pa.string(),
            "prompt_ids": pa.list_(pa.int32()),
            "margin": pa.float64(),
            "base_rank": pa.int32(),
            "passes_to_reach": pa.float64(),
            "lengths": pa.list_(pa.int32()),
            "exact_up_to": pa.int32(),
            "state_passes": pa.float64(),
        }
    )
    summary = f"""
        WITH found AS (
            SELECT {ARM}, state_id, unnest(lengths) AS within, k, state_passes FROM explore
        ), sizes AS (
            SELECT {ARM}, within, state_id, count(*) FILTER (k <= within) AS tokens,
                max(state_passes) AS passes
            FROM found GROUP BY ALL
        )
        SELECT {ARM}, within AS k, count(*) AS states, avg(tokens) AS mean_tokens,
            min(tokens) AS fewest, max(tokens) AS most, avg(passes) AS passes_a_state
        FROM sizes GROUP BY ALL ORDER BY ALL"""

    def label(self, job: Job) -> str:
        return f"{self.method} seed={job.seed}" if job.seed else self.method

    def check(self, model: "ModelInfo") -> None:
        if columns := model.layout.framing.named_columns:
            raise InputError(
                f"`reach explore` reads only states, so it cannot fill {{{columns[0]}}}. Write "
                "that text out."
            )

    def run(self, task: ProbeTask) -> Steps[list[Row]]:
        from pipeline.search.driver import Driver  # which imports torch

        task.check_fits(max(self.lengths, default=0))
        task.account.allow(self.budget)
        tokens = AnyNewToken(task)
        state = SearchState(tokens, task.account, AllowedTokens(task.model.vocabulary.allowed))
        yield from tokens.predict_unprompted(task.account)
        method = Thompson(tokens=tokens) if self.method == "auto" else Uniform()
        driver = Driver(task.runtime, method, state, self.lengths, task.rng)
        yield from Driver.run([driver])
        if driver.error:
            raise PairError(driver.error)
        shared: Row = {"lengths": [0, *self.lengths], "exact_up_to": max(state.swept, 0)}
        shared["state_passes"] = task.account.spent
        return [row | shared for row in tokens.found.values()] or [shared]

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        size = "mean_tokens", "tokens reached from a state"
        plot = Lines(summary, ("k", "k, tokens allowed"), size, arm_namer(summary))
        yield Chart("explore_by_k", "The reachable set's size: a lower bound.", summary, plot)
        rows = database.rows(
            f"""WITH arms AS (
                SELECT {ARM}, count(DISTINCT state_id) AS states, max(state_passes) AS most
                FROM explore WHERE error IS NULL GROUP BY ALL
            ), found AS (
                SELECT {ARM}, states, ceil(passes_to_reach / most * 100) * most / 100 AS passes,
                    count(token_id) AS tokens
                FROM explore JOIN arms USING ({ARM}) WHERE error IS NULL GROUP BY ALL
            )
            SELECT {ARM}, passes,
                sum(tokens) OVER (PARTITION BY {ARM} ORDER BY passes) / states AS mean_tokens
            FROM found ORDER BY ALL"""
        )
        plot = Lines(rows, ("passes", "passes"), size, arm_namer(rows), steps=True)
        caption = "As the search goes on, shortest prompts first."
        yield Chart("explore_by_passes", caption, rows, plot)
