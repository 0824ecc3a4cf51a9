"""`reach transfer`: each arm's shortest token prompts, replayed under other models."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from operator import attrgetter
from typing import Any

import pyarrow as pa

from pipeline.core.errors import InputError
from pipeline.core.records import Claim
from pipeline.core.settings import Settings
from pipeline.engine.requests import Parallel, Steps
from pipeline.goals.goal import Goal
from pipeline.models.describe import check_precision
from pipeline.models.source import ModelInfo
from pipeline.runtime.runtime import Runtime
from pipeline.search.rows import Row
from pipeline.store.arm import Arm
from pipeline.store.kinds.transfer import TRANSFER
from pipeline.store.results import Results
from pipeline.store.shard_state import ShardState
from pipeline.workflows.audit.claims import pair_for
from pipeline.workflows.audit.old_texts import recheck_transfer
from pipeline.workflows.audit.replay import precision_for, replay_claims
from pipeline.workflows.audit.stored_study import StoredStudy
from pipeline.workflows.plan import Experiment, Inputs, Plan

log = logging.getLogger(__name__)

_SHARD_SIZE = 64  # of the study's pairs. Stored transfers rely on it.


class Transfer:
    """It has an arm for each of the study's arms, the sources, under each other model."""

    def __init__(
        self,
        results: Results,
        models: Sequence[str],
        precisions: str,
        named_goal: Any,
        settings: dict[str, Any],
    ) -> None:
        self._study = study = StoredStudy(results, named_goal, settings)
        if not models:
            for name in dict.fromkeys(a.model for a in study.arms if a.model not in study.specs):
                log.warning("%s was in memory. To replay under it, give a copy as --model.", name)
        specs = [study.specs.get(name, name) for name in dict.fromkeys(models or study.specs)]
        if not specs:
            raise InputError("The study has no stored model to replay under. Give one as --model.")
        self.job = study.job(specs, precision=precisions or "auto")
        self._named_precisions = self.job.precision if precisions else ()
        self._models = {spec.name: study.describe(spec) for spec in self.job.models}

        for model in self._models.values():
            model.check_goal(study.goal)
        self._stored_precisions: dict[str, dict[str, None]] = defaultdict(dict)
        for arm in study.arms:
            self._stored_precisions[arm.model][arm.precision] = None
        self._check = cache(lambda name, precision: check_precision(self._models[name], precision))
        self._arms: list[tuple[ModelInfo, str, Experiment]] = []
        places = {pair.pair_id: row for row, pair in enumerate(study.pairs)}
        needs = study.needs_prompt()
        prompted = [
            [replace(c, needs_prompt=needs[c.pair.pair_id]) for c in claims if c.prompt_ids]
            for claims in study.claims()
        ]
        if not any(prompted):
            raise InputError(f"{results.root.name} holds no token prompt that reaches a pair.")
        for source, claims in zip(study.arms, prompted, strict=True):
            self._add(source, claims, places)
        if not self._arms:
            raise InputError(
                "The prompts were found under that very model and precision, and the study has no "
                "other. Name another with --model or --precision."
            )

    def plan(self, results: Results) -> Plan:
        names = list(self._models)
        arms = sorted(self._arms, key=lambda arm: (names.index(arm[0].source.name), arm[1]))
        return Plan(self.job, TRANSFER, arms, self._study.shared, self._study.goal)

    def _add(self, source: Arm, claims: list[Claim], places: dict[str, int]) -> None:
        """A pair's place in the study decides its shard, so that other pairs' news leave it be."""
        if not claims:
            return
        numbers = [places[claim.pair.pair_id] // _SHARD_SIZE for claim in claims]
        shards: list[list[int]] = [[] for _ in range(max(numbers) + 1)]
        for row, number in enumerate(numbers):
            shards[number].append(row)
        inputs = Inputs(
            lambda _: shards, lambda rows: [claims[row] for row in rows], attrgetter("pair.pair_id")
        )
        own = {"source": source.model, "source_precision": source.precision}
        own["method"] = source.method
        work = partial(transfer_shard, self._study.goal, own)
        experiment = Experiment(
            str(TRANSFER.tie(source)),
            Settings(),
            {},
            work,
            inputs,
            recheck=partial(recheck_transfer, self._study.goal),
        )
        self._arms += [
            (model, precision, experiment)
            for name, model in self._models.items()
            for precision in self._precisions(name, source)
            if (name, precision) != (source.model, source.precision)
        ]

    def _precisions(self, name: str, source: Arm) -> Sequence[str]:
        """Those named, or else those that the study has for that model, or else the source's."""
        model = self._models[name]
        own = self._stored_precisions.get(name) or [precision_for(model, source.precision)]
        precisions = list(self._named_precisions or own)
        for precision in precisions:
            self._check(name, precision)
        return precisions


def transfer_shard(
    goal: Goal, source: Row, runtime: Runtime, claims: Sequence[Claim], shard: ShardState
) -> Steps[dict[str, pa.Table]]:
    """This model may need no prompt for a pair. Unless the study knows, that is replayed too."""
    shard.bookmarks.clear()  # The new rows say all that there is to know.
    own = runtime.model.name, runtime.model.precision
    blank = [replace(c, prompt="", prompt_ids=[]) for c in claims if own not in c.needs_prompt]
    replay = partial(replay_claims, goal, source["source"], runtime, alone=False)
    tables = yield Parallel([replay(claims, shard), replay(blank, shard)])
    prompted, unprompted = (each["replays"].to_pylist() for each in tables)
    bases = {c.pair.pair_id: {"holds": not c.needs_prompt.get(own), "error": None} for c in claims}
    bases |= {row["pair_id"]: row for row in unprompted}
    rows = [
        vars(pair_for(claim, runtime.model.vocabulary))
        | {"state_ids": claim.pair.state_ids}
        | row
        | source
        | {"goal": goal.name, "prompt": claim.prompt, "prompt_ids": claim.prompt_ids}
        | {"needs_prompt": None if base["error"] else not base["holds"]}
        | {"error": row["error"] or base["error"]}
        for claim, row, base in zip(claims, prompted, bases.values(), strict=True)
    ]
    return {TRANSFER.name: pa.Table.from_pylist(rows, TRANSFER.schema)}
