"""Work that is checked and cut into shards, before any weight is loaded."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TypeAlias

import pyarrow as pa

from pipeline.core.digests import code_digest, own_classes
from pipeline.core.records import Ranking
from pipeline.core.settings import Settings
from pipeline.execution.unit import Work
from pipeline.execution.worker import library_versions
from pipeline.goals.goal import Goal
from pipeline.goals.problem import SAY
from pipeline.models.layout import Layout
from pipeline.models.source import ModelInfo
from pipeline.search.rows import Row
from pipeline.settings.study import Job
from pipeline.store.arm import Addition, Arm, Draw, Step
from pipeline.store.due import Bookmark, Depth, deepened
from pipeline.store.kinds.kind import TableKind
from pipeline.store.manifest import Manifest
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
# Given an input's rows by an earlier release, a bookmark by which to redo them if they are wrong.
Recheck: TypeAlias = Callable[[Layout, Any, Sequence[Row], Bookmark], Bookmark | None]


@dataclass(frozen=True)
class Inputs:
    """What an arm works on. Each input is known by its row."""

    shards: Callable[[Depth], Sequence[Sequence[int]]]  # each one's rows, for an arm of that depth
    take: Callable[[Sequence[int]], Sequence[Any]]  # the inputs of those rows
    name_of: Callable[[Any], str]  # an input's id
    withdrawn: frozenset[int] = frozenset()  # rows that were added, never begun, and taken back
    additions: tuple[Addition, ...] = ()
    samples: tuple[Draw, ...] = ()


@dataclass(frozen=True)
class Experiment:
    """What is done on a model: a method with its settings, or a probe with its."""

    label: str
    own: Settings  # Those that differ from their defaults identify its results.
    fixed: dict[str, Any]  # These settings always do.
    work: Work
    inputs: Inputs
    depth: Depth | None = None  # of one that can be deepened
    cut: Cut = lambda inputs, *_: [list(range(len(inputs)))]
    # For a model, at a depth, with so many inputs.
    ranking: Callable[[ModelInfo, Depth, int], Ranking | None] = lambda *_: None
    provenance: dict[str, str] = field(default_factory=dict)
    recheck: Recheck | None = None
    untrained: int | None = None  # the seed of fresh weights


@dataclass(frozen=True)
class Plan:
    job: Job
    kind: TableKind
    arms: Sequence[tuple[ModelInfo, str, Experiment]]  # each with its precision, which may be auto
    shared: dict[str, Any] = field(default_factory=dict)  # what the table's arms must agree on
    goal: Goal = SAY
    files: dict[str, pa.Table] = field(default_factory=dict)  # to keep beside the results
    stored: Sequence[ArmProgress] = ()  # the table's arms that have results
    warnings: tuple[str, ...] = ()  # about the question

    @cached_property
    def models(self) -> dict[str, ModelInfo]:
        return {model.source.name: model for model, _, _ in self.arms}

    @cached_property
    def experiments(self) -> dict[str, Experiment]:
        return {experiment.label: experiment for _, _, experiment in self.arms}

    @property
    def in_auto(self) -> dict[str, ModelInfo]:
        return {model.source.name: model for model, asked, _ in self.arms if asked == "auto"}

    def digests(self, model: ModelInfo) -> dict[str, str]:
        return model.digests | ({"the goal's code": self._goal_code} if self._goal_code else {})

    @cached_property
    def _goal_code(self) -> str | None:
        return code_digest(own_classes(self.goal))

    def manifest(self, auto_precision: Mapping[str, str]) -> Manifest:
        """The arms, given what `auto` means for each model."""
        by_label = {each.arm.method: each.arm for each in self.stored}
        by_stem, arms = {each.arm.stem: each for each in self.stored}, {}
        for model, asked, experiment in self.arms:
            precision = auto_precision[model.source.name] if asked == "auto" else asked
            arm = self._arm(model, precision, experiment, by_label.get(experiment.label))
            arms[arm.stem] = arm.model_copy(
                update=_extent(model, experiment, by_stem.get(arm.stem))
            )
        versions = (library_versions(_LIBRARIES),)
        return Manifest(
            arms=tuple(arms.values()), auto_precision=dict(auto_precision), libraries=versions
        )

    def _arm(
        self, model: ModelInfo, precision: str, experiment: Experiment, alike: Arm | None
    ) -> Arm:
        changed = experiment.own.model_dump(mode="json", exclude_defaults=True)
        every = experiment.own.model_dump(mode="json")
        settings = experiment.fixed | changed
        if experiment.depth:  # The files keep their names, which hold the first budget.
            settings["budget"] = (alike.first_depth if alike else experiment.depth).budget
        return Arm(
            table=self.kind.name,
            model=model.source.name,
            revision=model.revision,
            behaviour=model.behaviour,
            digests=self.digests(model),
            precision=precision,
            method=experiment.label,
            settings=settings,
            defaults={key: value for key, value in every.items() if key not in changed},
            shared=self.shared,
            shards=0,
            inputs=0,
            folder=None if model.source.commit else model.source.location,
            additions=experiment.inputs.additions,
            samples=experiment.inputs.samples,
            warnings=self.warnings,
        )


def _extent(model: ModelInfo, experiment: Experiment, stored: ArmProgress | None) -> dict[str, Any]:
    """An arm's shards, inputs and steps, given what it has stored."""
    asked, inputs = experiment.depth, experiment.inputs
    depth, steps = asked or Depth(), tuple[Step, ...]()
    if asked and stored:
        depth = deepened(asked, stored.bookmarks, None if stored.missing else stored.arm.depth)
        steps = stored.arm.steps
    shards = inputs.shards(depth)
    sizes = [len(rows) - len(inputs.withdrawn.intersection(rows)) for rows in shards]
    step = Step(**vars(depth), inputs=sum(sizes), shards=len(sizes))
    work = {"budget", "lengths", "inputs", "shards"}
    if asked and not (
        steps and steps[-1].model_dump(include=work) == step.model_dump(include=work)
    ):
        began = datetime.now(UTC).isoformat(timespec="seconds")
        ranking = experiment.ranking(model, depth, step.inputs)
        steps = (*steps, step.model_copy(update={"began": began, "ranking": ranking}))
    reduced = {n: size for n, size in enumerate(sizes) if size < max(len(shards[n]), 1)}
    return {"shards": step.shards, "inputs": step.inputs, "steps": steps, "reduced": reduced}
