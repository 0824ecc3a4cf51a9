"""Replays groups of claims, each under its own model and precision or under others."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice

from pipeline.core.errors import InputError
from pipeline.execution.executor import Executor
from pipeline.execution.unit import WorkUnit
from pipeline.models.precision import DTYPES
from pipeline.models.source import ModelInfo, check_precision, describe
from pipeline.pairs.read import check_ids
from pipeline.search.rows import Row
from pipeline.settings.study import ExecutionConfig, ModelSpec
from pipeline.workflows.audit.claims import Claims, StoredArm, job_of, spec_of
from pipeline.workflows.audit.replay import replay_claims
from pipeline.workflows.precision import measured_precision

log = logging.getLogger(__name__)

_CLAIMS_IN_A_UNIT = 64


class Auditor:
    """With no `model` or no `precision`, a claim is replayed under its own."""

    def __init__(self, model: str | None, precision: str | None, trust_remote_code: bool) -> None:
        self._name, self._precision, self._trust = model, precision, trust_remote_code
        self._describe = cache(describe)

    def replay(self, groups: Sequence[Claims], workers: ExecutionConfig) -> Iterator[Row]:
        """Refuses what cannot work at once, and replays as the rows are asked for."""
        return self._rows([(claims, *self._prepare(claims)) for claims in groups], workers)

    def _rows(
        self, groups: list[tuple[Claims, ModelInfo, str]], workers: ExecutionConfig
    ) -> Iterator[Row]:
        with Executor(workers) as executor:
            units = []
            for claims, model, asked in groups:
                precision = measured_precision(model, executor) if asked == "auto" else asked
                source, owner = model.source, None
                if arm := claims.arm:
                    name = arm.model
                    if name == source.name and arm.revision != model.revision:
                        name, source = (
                            _at(name, arm.revision),
                            replace(source, name=_at(name, model.revision)),
                        )
                    owner = f"{name}, {arm.precision}, {arm.method}"
                work = partial(replay_claims, claims.goal, owner)
                while some := list(islice(claims.claims, _CLAIMS_IN_A_UNIT)):
                    units.append(WorkUnit(source, precision, work, some))
            for tables in executor.map(units):
                yield from tables["replays"].to_pylist()

    def _prepare(self, claims: Claims) -> tuple[ModelInfo, str]:
        arm = claims.arm
        if name := self._name or claims.model:
            spec = ModelSpec(name=name)
        elif arm:
            spec = spec_of(arm)
        else:
            raise InputError(
                "The file has no column `model` to say what it is about. Give --model."
            )
        settings = {"precision": self._precision or "auto", "trust_remote_code": self._trust}
        job = job_of(spec, claims.framing, **settings)
        if len(job.precision) > 1:
            raise InputError("precision: give one.")
        described, precision = self._describe(spec, job), str(job.precision[0])
        own = arm.precision if arm else claims.precision
        if own and not self._precision and not described.source.precision:
            precision = own if own in (*DTYPES, "int8") else "auto"
            check_precision(described, precision)
        if claims.stored and not self._name:
            _warn_of_changes(claims.stored, described)
        if claims.pairs:
            check_ids(claims.pairs, described.vocabulary, described.source.name)
        return described, precision


def _at(model: str, revision: str) -> str:
    """Where one name stands for two sets of weights."""
    return f"{model}@{revision.removeprefix('sha256:')[:10]}"


def _warn_of_changes(stored: StoredArm, model: ModelInfo) -> None:
    progress, arm = stored.progress, stored.progress.arm
    if progress.unnamed and (
        lines := stored.results.outdated_rows(progress, stored.pairs(), model)
    ):
        log.warning(
            "These rows are from an earlier release, and would now come out otherwise. Their "
            "claims are replayed as this release poses them.\n%s",
            "\n".join(lines),
        )
    elif model.revision != arm.revision:
        log.warning("%s has changed since these results were found.", arm.folder or arm.model)
