"""A study as its folder describes it, for the commands that follow one up."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow.dataset as ds

from pipeline.core.errors import InputError
from pipeline.core.records import Claim
from pipeline.core.settings import validated
from pipeline.models.describe import describe
from pipeline.models.source import ModelInfo
from pipeline.pairs.read import NamedColumns
from pipeline.settings.study import Job, ModelSpec
from pipeline.store.folder import PAIRS
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.results import Results
from pipeline.store.writer import begun_arms
from pipeline.workflows.audit.claims import claims_of, pairs_of, spec_of
from pipeline.workflows.audit.old_texts import for_other_models


class StoredStudy:
    """It has only the arms that have results, and whose prompts are tokens."""

    def __init__(self, results: Results, named_goal: Any, settings: dict[str, Any]) -> None:
        """`settings` say how the new work is done, and not what is asked."""
        self._results, self._settings = results, settings
        every = results.scan(begun_arms(results, OUTCOMES))
        kinds = (results.rows(each).head(1, ["prompt_kind"])[0].to_pylist() for each in every)
        self._own = [each for each, kind in zip(every, kinds, strict=True) if kind == ["tokens"]]
        if not self._own:
            raise InputError(
                f"{results.root.name} holds no outcomes of a search for token prompts. Give the "
                "folder of a `reach run` with a method such as auto."
            )
        self.arms = arms = [each.arm for each in self._own]
        self.shared, self.framing = arms[0].shared, arms[0].framing
        self.goal, self._table = arms[0].goal.loaded(named_goal), pairs_of(results, every)
        if self._table is None:
            raise InputError(
                f"{results.root.name} has lost {PAIRS}. Run the study again, which restores it."
            )
        self.pairs = list(NamedColumns.of(self.framing, self.goal).pairs_in(self._table))
        self.specs = {arm.model: spec_of(arm) for arm in arms if not arm.in_memory}

    def claims(self) -> Iterator[Iterator[Claim]]:
        """Arm by arm, for other models."""
        trust = bool(self._settings.get("trust_remote_code"))
        for each in self._own:
            yield for_other_models(
                claims_of(self._results, each, self._table, self.goal), each, trust
            )

    def needs_prompt(self) -> dict[str, dict[tuple[str, str], bool]]:
        """For each pair, under each stored model and precision that has been asked it."""
        needs: dict[str, dict[tuple[str, str], bool]] = defaultdict(dict)
        asked = (ds.field("k") == 0) & ds.field("error").is_null()
        for each in (each for each in self._own if each.arm.model in self.specs):
            rows = self._results.rows(each).to_table(["pair_id", "reached"], filter=asked)
            for pair_id, reached in zip(*rows.to_pydict().values(), strict=True):
                needs[pair_id][each.arm.model, each.arm.precision] = not reached
        return needs

    def searched_rows(self) -> int:
        """How many of the pairs there are, up to the last that has results."""
        begun = set[str]()
        for rows in map(self._results.rows, self._own):
            begun.update(rows.to_table(["pair_id"], filter=ds.field("k") == 0)[0].to_pylist())
        return max(row for row, pair in enumerate(self.pairs, 1) if pair.pair_id in begun)

    def job(self, specs: Iterable[Any], **settings: Any) -> Job:
        own = self._settings | settings | {"models": list(specs)}
        return validated(Job, self.framing.model_dump() | own)

    def describe(self, spec: ModelSpec) -> ModelInfo:
        return describe(spec, self.job([spec]))
