"""An arm: one method on one model in one precision, whose rows are a set of shard files."""

import hashlib
import json
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from pipeline.core.records import IN_MEMORY, Ranking
from pipeline.goals.goal import Goal
from pipeline.goals.registry import goal_in
from pipeline.settings.framing import Framing
from pipeline.store.due import Depth

# Of the shared settings, those that keep a study's first values when it is deepened.
FIRST_VALUES = ("pairs", "lengths", "shard_size")


class Record(BaseModel):
    # Unknown keys are kept, so that a release may add one without a new format version.
    model_config = ConfigDict(frozen=True, extra="allow")


class Step(Record):
    """What an arm was asked for in all, from one run on."""

    budget: int | None
    lengths: tuple[int, ...]
    inputs: int
    shards: int
    began: str | None = None
    ranking: Ranking | None = None  # of a method that has the choice


class Addition(Record):
    """Pairs that joined a study together. They follow the earlier ones, in shards of their own."""

    rows: int  # with all the earlier ones
    pairs: str  # the digest of those rows
    shard_size: int


class Draw(Record):
    """A sample of states that joined a calibration. It follows the earlier ones likewise."""

    rows: int  # the study's first, which it was drawn from
    states: int
    state: int | None = None  # the first row of the one state that it is, if it was picked


class Arm(Record):
    """`settings` and `shared` are what its files' names were hashed from, so they keep the budget,
    lengths and pairs that it began with. The properties give the present values.
    """

    table: str
    model: str
    revision: str
    precision: str
    method: str  # its label
    # The method's own. Those left at their defaults stand apart, outside the arm's identity,
    # so that a release which adds a setting can resume the results of one before it.
    settings: dict[str, Any]
    defaults: dict[str, Any]
    shared: dict[str, Any]  # what all arms of the table must agree on
    shards: int
    inputs: int  # how many pairs, states or texts
    folder: str | None = None  # that the model was loaded from, if it is not on the hub
    steps: tuple[Step, ...] = ()
    additions: tuple[Addition, ...] = ()
    samples: tuple[Draw, ...] = ()
    behaviour: dict[str, Any] | None = None  # of the model; earlier releases stored none
    digests: dict[str, str] = {}  # of the model's files and the goal's code, by what they are of
    reduced: dict[int, int] = {}  # the inputs left to each shard from which some were taken back
    warnings: tuple[str, ...] = ()  # about the question, from its last run
    condition: str = Field(default="", exclude=True)  # of its folder, while that is compared

    @cached_property
    def stem(self) -> str:
        """Starts the arm's file names. The hash covers all that shapes their rows."""
        identity = [
            self.table,
            self.model,
            self.revision,
            self.precision,
            self.method,
            self.settings,
            self.shared,
        ]
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).hexdigest()
        words = (self.model.rstrip("/").rsplit("/")[-1], self.precision, self.method)
        readable = "-".join(re.sub(r"[^A-Za-z0-9]+", "-", word)[:40] for word in words)
        return f"{readable.strip('-')}-{digest[:10]}"

    @cached_property
    def words(self) -> dict[str, list[str]]:
        """Its vocabulary, if it has one, under the digest that stands for it when it is stored."""
        words = (self.shared | self.settings).get("vocabulary")
        return {hashlib.sha256(json.dumps(words).encode()).hexdigest(): words} if words else {}

    def without_words(self) -> Self:
        return self._with_vocabulary(*self.words) if self.words else self

    def with_words(self, vocabularies: Mapping[str, list[str]]) -> Self | None:
        """None if its own is not among these."""
        stored = (self.shared | self.settings).get("vocabulary")
        if not isinstance(stored, str):
            return self
        return self._with_vocabulary(vocabularies[stored]) if stored in vocabularies else None

    def _with_vocabulary(self, vocabulary: str | list[str]) -> Self:
        field = "shared" if "vocabulary" in self.shared else "settings"
        return self.model_copy(update={field: getattr(self, field) | {"vocabulary": vocabulary}})

    def file(self, shard: int, companion: str | None = None) -> str:
        return f"{companion or self.table}/{self.stem}-{shard:05}.parquet"

    @property
    def first_depth(self) -> Depth:
        return Depth(self.settings.get("budget"), tuple(self.shared.get("lengths", ())))

    @property
    def depth(self) -> Depth:
        last = self.steps[-1] if self.steps else None
        return Depth(last.budget, last.lengths) if last else self.first_depth

    @property
    def budget(self) -> int | None:
        """The passes that a pair may take, after the last step. None is no limit."""
        return self.depth.budget

    @property
    def lengths(self) -> tuple[int, ...]:
        """After the last step, without 0."""
        return self.depth.lengths

    @property
    def ranking(self) -> Ranking | None:
        """That of the last step."""
        return self.steps[-1].ranking if self.steps else None

    @property
    def in_memory(self) -> bool:
        return self.revision.startswith(IN_MEMORY)

    @property
    def method_name(self) -> str | None:
        return self.settings.get("name")

    @property
    def method_settings(self) -> dict[str, Any]:
        """With the defaults, and without the budget."""
        return {k: v for k, v in (self.defaults | self.settings).items() if k != "budget"}

    @property
    def changed_settings(self) -> dict[str, Any]:
        """Those of them that a study file must give."""
        kept = {k: v for k, v in self.settings.items() if k not in ("name", "budget")}
        return {k: v for k, v in kept.items() if (k, v) != ("echo", True)}

    @property
    def overlap(self) -> bool:
        return bool(self.settings.get("overlap", True))

    @property
    def echo(self) -> bool:
        """A prompt that may not overlap the target cannot echo it."""
        return self.overlap and self.settings.get("echo", True)

    @property
    def question(self) -> dict[str, Any]:
        """The shared settings that no deepening changes."""
        return {name: value for name, value in self.shared.items() if name not in FIRST_VALUES}

    @property
    def first_pairs(self) -> str | None:
        """The digest of the pairs that it began with. A probe has none."""
        return self.shared.get("pairs")

    @property
    def seed(self) -> int:
        """The study's."""
        return int(self.shared.get("seed", 0))

    @property
    def typed_only(self) -> bool:
        return bool(self.shared.get("typed_only"))

    @property
    def goal(self) -> Goal:
        """A user's goal is only named, and is not imported."""
        return goal_in(self.shared)

    @property
    def framing(self) -> Framing:
        stored = self.shared | self.settings
        return Framing(**{key: stored[key] for key in Framing.model_fields if key in stored})
