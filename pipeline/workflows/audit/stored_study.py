"""A study as its folder describes it, for the commands that follow one up."""

from collections.abc import Iterable
from typing import Any

import pyarrow.dataset as ds

from pipeline.core.errors import InputError
from pipeline.core.settings import validated
from pipeline.models.source import ModelInfo, describe
from pipeline.settings.study import Job, ModelSpec
from pipeline.store.folder import PAIRS
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.results import Results
from pipeline.store.writer import begun_arms
from pipeline.workflows.audit.claims import spec_of, stored_claims


class StoredStudy:
    """It has only the arms that have results, and whose prompts are tokens."""

    def __init__(self, results: Results, settings: dict[str, Any]) -> None:
        """`settings` say how the new work is done, and not what is asked."""
        self.results, self._settings = results, settings
        listed = begun_arms(results, OUTCOMES)
        every = [(each.stored, each) for each in stored_claims(results, listed) if each.stored]
        self._own = [(stored, claims) for stored, claims in every if stored.has_token_prompts]
        if not self._own:
            raise InputError(
                f"{results.root.name} holds no outcomes of a search for token prompts. Give the "
                "folder of a `reach run` with a method such as auto."
            )
        first, claims = self._own[0]
        self.arms = [stored.progress.arm for stored, _ in self._own]
        self.claims = [claims.claims for _, claims in self._own]  # arm by arm
        self.shared, self.framing = self.arms[0].shared, claims.framing
        self.goal = claims.goal.loaded()
        self.pairs = list(first.pairs().values())
        if not self.pairs:
            raise InputError(
                f"{results.root.name} has lost {PAIRS}. Run the study again, which restores it."
            )
        # Of the models that can be loaded again.
        self.specs = {a.model: spec_of(a) for a in self.arms if not a.in_memory}

    def searched_rows(self) -> int:
        """How many of the pairs there are, up to the last that has results."""
        begun = set[str]()
        for stored, _ in self._own:
            ids = stored.rows.to_table(["pair_id"], filter=ds.field("k") == 0)["pair_id"]
            begun.update(ids.to_pylist())
        return max(row for row, pair in enumerate(self.pairs, 1) if pair.pair_id in begun)

    def job(self, specs: Iterable[Any], **settings: Any) -> Job:
        own = self._settings | settings | {"models": list(specs)}
        return validated(Job, self.framing.model_dump() | own)

    def describe(self, spec: ModelSpec) -> ModelInfo:
        """Refuses a model of the study whose stored rows it would not give again."""
        model = describe(spec, self.job([spec]))
        for stored, _ in self._own:
            progress, name = stored.progress, self.results.root.name
            if progress.arm.model != spec.name:
                continue
            if progress.arm.revision != model.revision:
                raise InputError(
                    f"{spec.folder or spec.name} has changed since {name} was made. Put back the "
                    "weights that the study ran on."
                )
            if self.results.outdated_rows(progress, stored.pairs(), model):
                raise InputError(
                    f"{name} holds rows from an earlier release that would now come out otherwise. "
                    "First run the study's command again, which says how to redo them."
                )
        return model
