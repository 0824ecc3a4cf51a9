"""Work that is checked and cut into shards, before any weight is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import product
from typing import Any, TypeAlias

import pyarrow as pa

from pipeline.analysis.rows import ArmKey
from pipeline.core.records import Ranking
from pipeline.core.settings import Settings
from pipeline.execution.unit import Work
from pipeline.execution.worker import library_versions
from pipeline.models.source import ModelInfo
from pipeline.settings.study import Job
from pipeline.store.due import Depth, deepened
from pipeline.store.manifest import Addition, Arm, Manifest, Sample, Step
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

# Cuts a shard's inputs into units, as indices, for a model at a depth, on a GPU or not.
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
    cut: Cut = lambda inputs, *_: [list(range(len(inputs)))]
    # For a model, at a depth, with so many inputs.
    ranking: Callable[[ModelInfo, Depth, int], Ranking | None] = lambda *_: None
    provenance: dict[str, str] = field(default_factory=dict)
    shards: Sequence[Sequence[int]] | None = None  # in place of the plan's


@dataclass(frozen=True)
class Plan:
    job: Job
    table: str
    unit: str  # what the input's rows are
    models: dict[str, ModelInfo]  # by name
    experiments: dict[str, Experiment]  # by label
    shards: Callable[[Depth], Sequence[Sequence[int]]]  # each one's rows of the input, for an arm
    take: Callable[[Sequence[int]], Sequence[Any]]  # those rows
    name_of: Callable[[Any], str]  # an input's id
    shared: dict[str, Any] = field(default_factory=dict)  # what the table's arms must agree on
    files: dict[str, pa.Table] = field(default_factory=dict)  # to keep beside the results
    additions: tuple[Addition, ...] = ()
    stored: Sequence[ArmProgress] = ()  # the table's arms that have results
    withdrawn: frozenset[int] = frozenset()  # rows that were added, never begun, and taken back
    samples: tuple[Sample, ...] = ()
    arms: Sequence[ArmKey] = ()  # in place of every model in every precision with every experiment
    # Whether an arm's stored shard was made from inputs that have changed since.
    is_stale: Callable[[Arm, int], bool] = lambda *_: False

    @property
    def keys(self) -> Sequence[ArmKey]:
        """Each arm's model, precision and label. The precision may be `auto`."""
        return self.arms or list(product(self.models, self.job.precision, self.experiments))

    @property
    def in_auto(self) -> dict[str, ModelInfo]:
        """The models for which the precision `auto` is asked."""
        return {name: self.models[name] for name, precision, _ in self.keys if precision == "auto"}

    def shards_of(self, label: str, depth: Depth) -> Sequence[Sequence[int]]:
        return self.experiments[label].shards or self.shards(depth)

    def manifest(self, auto_precision: Mapping[str, str]) -> Manifest:
        """The arms, model by model, given what `auto` means for each."""
        arms = (
            self._arm(self.models[name], auto_precision[name] if asked == "auto" else asked, label)
            for name, asked, label in self.keys
        )
        distinct = tuple({arm.stem: arm for arm in arms}.values())
        versions = (library_versions(_LIBRARIES),)
        return Manifest(arms=distinct, auto_precision=dict(auto_precision), libraries=versions)

    def _arm(self, model: ModelInfo, precision: str, label: str) -> Arm:
        experiment = self.experiments[label]
        changed = experiment.own.model_dump(mode="json", exclude_defaults=True)
        every = experiment.own.model_dump(mode="json")
        settings = experiment.fixed | changed
        if experiment.depth:  # The files keep their names, which hold the first budget.
            alike = (each.arm for each in self.stored if each.arm.method == label)
            settings["budget"] = next((a.first_depth for a in alike), experiment.depth).budget
        arm = Arm(
            table=self.table,
            model=model.source.name,
            revision=model.revision,
            behaviour=model.behaviour,
            precision=experiment.precision or precision,
            method=label,
            settings=settings,
            defaults={key: value for key, value in every.items() if key not in changed},
            shared=self.shared,
            shards=0,
            inputs=0,
            folder=None if model.source.commit else model.source.location,
            additions=self.additions,
            samples=self.samples,
        )
        return arm.model_copy(update=self._extent(arm.stem, model, label))

    def _extent(self, stem: str, model: ModelInfo, label: str) -> dict[str, Any]:
        """An arm's shards, inputs and steps, given what it has stored."""
        asked = self.experiments[label].depth
        depth, steps = asked or Depth(), tuple[Step, ...]()
        if asked and (stored := next((e for e in self.stored if e.arm.stem == stem), None)):
            depth = deepened(asked, stored.bookmarks, None if stored.missing else stored.arm.depth)
            steps = stored.arm.steps
        shards = self.shards_of(label, depth)
        sizes = [len(rows) - len(self.withdrawn.intersection(rows)) for rows in shards]
        step = Step(**vars(depth), inputs=sum(sizes), shards=len(sizes))
        work = {"budget", "lengths", "inputs", "shards"}
        if asked and not (
            steps and steps[-1].model_dump(include=work) == step.model_dump(include=work)
        ):
            began = datetime.now(UTC).isoformat(timespec="seconds")
            ranking = self.experiments[label].ranking(model, depth, step.inputs)
            steps = (*steps, step.model_copy(update={"began": began, "ranking": ranking}))
        reduced = {n: size for n, size in enumerate(sizes) if size < max(len(shards[n]), 1)}
        return {"shards": step.shards, "inputs": step.inputs, "steps": steps, "reduced": reduced}
