"""Work that is checked and cut into shards, before any weight is loaded."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, TypeAlias

import pyarrow as pa

from pipeline.core.settings import Settings
from pipeline.execution.shard import Work
from pipeline.execution.worker import library_versions
from pipeline.models.loading import auto_precision
from pipeline.models.source import ModelInfo
from pipeline.settings.study import Job
from pipeline.store.bookmarks import Depth
from pipeline.store.manifest import Addition, Arm, Manifest, Step
from pipeline.store.progress import ArmProgress

_LIBRARIES = (
    "llm-reachability",
    "torch",
    "transformers",
    "bitsandbytes",
    "numpy",
    "pyarrow",
    "ray",
)

# Cuts a shard's inputs into parts, as indices, for a model at a depth, on a GPU or not.
Cut: TypeAlias = Callable[[Sequence[Any], ModelInfo, Depth, bool], list[list[int]]]


@dataclass(frozen=True)
class Experiment:
    """What is done on every model: a method with its settings, or a probe with its."""

    own: Settings  # Only those that differ from their defaults identify its results.
    fixed: dict[str, Any]  # and all of these
    work: Work
    untrained: int | None = None  # the seed of fresh weights
    precision: str | None = None  # in place of the job's
    depth: Depth | None = None  # of one that can be deepened
    cut: Cut | None = None
    provenance: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Plan:
    job: Job
    table: str
    unit: str  # what the input's rows are
    models: dict[str, ModelInfo]  # by name
    experiments: dict[str, Experiment]  # by label
    shards: Sequence[Sequence[int]]  # each one's rows of the input
    take: Callable[[Sequence[int]], Sequence[Any]]  # those rows
    name_of: Callable[[Any], str]  # an input's id
    shared: dict[str, Any] = field(default_factory=dict)  # what the table's arms must agree on
    files: dict[str, pa.Table] = field(default_factory=dict)  # to keep beside the results
    additions: tuple[Addition, ...] = ()
    stored: Sequence[ArmProgress] = ()  # the table's arms that have results

    @property
    def size(self) -> int:
        return sum(map(len, self.shards))

    def manifest(self, stored: Manifest | None, on_gpu: Callable[[], bool]) -> Manifest:
        """The arms, model by model. `auto` keeps the precision that it had in `stored`."""
        arms, autos = {}, {}
        for name, model in self.models.items():
            if "auto" in self.job.precision:
                earlier = stored.auto_precision.get(name) if stored else None
                autos[name] = (
                    model.source.precision or earlier or auto_precision(model.config, on_gpu())
                )
            for precision in self.job.precision:
                for label in self.experiments:
                    arm = self._arm(model, autos[name] if precision == "auto" else precision, label)
                    arms[arm.stem] = self._deepened(arm, self.experiments[label].depth)
        versions = library_versions(_LIBRARIES)
        return Manifest(arms=tuple(arms.values()), auto_precision=autos, libraries=(versions,))

    def _arm(self, model: ModelInfo, precision: str, label: str) -> Arm:
        experiment = self.experiments[label]
        changed = experiment.own.model_dump(mode="json", exclude_defaults=True)
        every = experiment.own.model_dump(mode="json")
        settings = experiment.fixed | changed
        if experiment.depth:  # The files keep their names, which hold the first budget.
            alike = (each.arm for each in self.stored if each.arm.method == label)
            settings["budget"] = next((a.first_depth for a in alike), experiment.depth).budget
        return Arm(
            table=self.table,
            model=model.source.name,
            revision=model.revision,
            behaviour=model.behaviour,
            precision=experiment.precision or precision,
            method=label,
            settings=settings,
            defaults={key: value for key, value in every.items() if key not in changed},
            shared=self.shared,
            shards=len(self.shards),
            inputs=self.size,
            folder=None if model.source.commit else model.source.location,
            additions=self.additions,
        )

    def _deepened(self, arm: Arm, asked: Depth | None) -> Arm:
        if asked is None:
            return arm
        progress = next((each for each in self.stored if each.arm.stem == arm.stem), None)
        depth = _at_least(asked, progress) if progress else asked
        steps = progress.arm.every_step if progress else ()
        step = Step(**vars(depth), inputs=arm.inputs, shards=arm.shards)
        if not steps or steps[-1].model_copy(update={"began": None}) != step:
            began = datetime.now(UTC).isoformat(timespec="seconds")
            steps = (*steps, step.model_copy(update={"began": began}))
        return arm.model_copy(update={"steps": steps})


def _at_least(asked: Depth, progress: ArmProgress) -> Depth:
    """What has been done is never asked less of. A step that was only begun can be taken back."""
    bookmarks = progress.bookmarks
    ended = [b.depth for b in bookmarks if not (b.final or b.failed) and b.depth.budget != 0]
    given = ended or [asked] if progress.missing else [progress.arm.depth]
    least = min(given, key=lambda depth: depth.most_passes)
    lengths = {k for depth in (asked, *(b.depth for b in bookmarks)) for k in depth.lengths}
    return Depth(max(asked, least, key=lambda d: d.most_passes).budget, tuple(sorted(lengths)))
