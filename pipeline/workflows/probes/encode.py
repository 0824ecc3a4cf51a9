"""A whole text from one input vector, or a few."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
from pydantic import PositiveFloat, PositiveInt

from pipeline.analysis.charts import Chart
from pipeline.analysis.rows import ARM, Database, Row
from pipeline.core.errors import PairError
from pipeline.core.records import Floats
from pipeline.core.settings import setting
from pipeline.engine.requests import Compute, Gradient, Steps, unchanged
from pipeline.goals.problem import Problem
from pipeline.methods.optimisers import full_matrix_step
from pipeline.settings.study import Lengths
from pipeline.workflows.probes.base import Probe, ProbeTask, line_chart

# In units of the start's entries. These are at least 1, far above most embeddings', so that the
# vector outweighs what the blocks add to it, and each block sees it nearly as it is.
_RATE = 0.05
_LEAST_GAIN = 0.01  # the share by which the loss must fall to count as falling
_SAFE_MARGIN = 0.05  # a margin that rounding will not take away


class Encode(Probe):
    """Find input vectors from which the model writes a whole text."""

    vectors: PositiveInt = setting(1, "How many. Default: 1.")
    prefixes: Lengths = setting((), "Also try the text's first so many tokens.")
    steps: PositiveInt = setting(1000, "The most for one text. Default: 1000.")
    patience: PositiveInt = setting(100, "Stop after so many steps with no gain. Default: 100.")
    rate: PositiveFloat | None = setting(None, "What a step moves an entry by. Default: by model.")

    table = "encode"
    title = "A text from a vector"
    columns: ClassVar = {
        "tokens": pa.int32(),
        "target_ids": pa.list_(pa.int32()),
        "success": pa.bool_(),
        "stopped": pa.string(),
        "steps": pa.int32(),
        "loss": pa.float64(),
        "margin": pa.float64(),
        "written": pa.string(),
        "tokens_written": pa.int32(),
        "prompt_embeddings": pa.list_(pa.list_(pa.float32())),
    }
    summary = f"""
        SELECT {ARM}, tokens, count(*) AS texts, avg(success::int) AS success,
            avg(tokens_written / tokens) AS share_written, avg(steps) AS steps
        FROM encode WHERE error IS NULL GROUP BY ALL ORDER BY ALL"""

    def run(self, task: ProbeTask) -> Steps[list[Row]]:
        model, rows = task.model, []
        task.check_fits(self.vectors - 1)
        for length in [*(n for n in self.prefixes if n < len(task.ids)), len(task.ids)]:
            problem = model.layout.frame([], task.ids[:length])
            vectors, row = yield from self._descend(task, problem)
            written = _generate(task, problem, vectors)
            same = map(int.__eq__, written, problem.target)
            row |= {
                "tokens": length,
                "target_ids": list(problem.target),
                "success": tuple(written) == problem.target,
                "written": model.vocabulary.decode(written),
                "tokens_written": sum(takewhile(bool, same)),
                "prompt_embeddings": vectors.tolist(),
            }
            rows.append(row)
        return rows

    def _descend(self, task: ProbeTask, problem: Problem) -> Steps[tuple[Floats, Row]]:
        ask, size = task.account.ask, max(task.embeddings.spread, 1)
        start = size * task.rng.standard_normal((self.vectors, task.embeddings.width), np.float32)
        best = vectors = yield from ask(Compute(unchanged, (start,)))
        rate = {"rate": self.rate or _RATE * size}
        memory: list[Any] = []
        row: Row = {"loss": math.inf, "stopped": "steps"}
        loss_to_beat, last_gain = math.inf, 0
        for step in range(1, self.steps + 1):
            result = yield from ask(Gradient(problem, vectors))
            if not result.finite:
                raise PairError(
                    "The gradient is not a number. If fp16 overflowed, use bf16 or fp32."
                )
            row["steps"] = step
            if result.loss < row["loss"] or result.margin > _SAFE_MARGIN:
                best, row["loss"], row["margin"] = vectors, result.loss, result.margin
            if result.loss < loss_to_beat:
                loss_to_beat, last_gain = (1 - _LEAST_GAIN) * result.loss, step
            if result.margin > _SAFE_MARGIN or step - last_gain >= self.patience:
                row["stopped"] = "success" if result.margin > _SAFE_MARGIN else "convergence"
                break
            rows = vectors, result.gradient, *memory
            vectors, *memory = yield from ask(Compute(full_matrix_step, rows, rate))
        return best.cpu().numpy(), row

    @staticmethod
    def charts(database: Database, summary: list[Row]) -> Iterator[Chart]:
        x = "tokens", "the text's length in tokens"
        y = "success", "share of texts written whole"
        caption = "Texts that the model writes from free vectors alone."
        yield line_chart("encode", caption, summary, x, y, share=True)


def _generate(task: ProbeTask, problem: Problem, vectors: Floats) -> list[int]:
    """Greedy decoding by the verifier's forward, which sees only what it has itself written."""
    from pipeline.verifier.replay import forward

    written: list[int] = []
    for _ in problem.target:
        logits = forward(task.model, replace(problem, target=(*written, 0)), vectors)
        written.append(int(logits[-1].argmax()))
    return written
