"""study.json: what a folder of results holds, and what may be added to it."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from pipeline.core.errors import InputError, gist
from pipeline.core.records import Ranking
from pipeline.settings.framing import Framing
from pipeline.store.due import Depth
from pipeline.store.schema import FOLLOW_UPS

FORMAT_VERSION = 2


class _Record(BaseModel):
    # Unknown keys are kept, so that a release may add one without a new format version.
    model_config = ConfigDict(frozen=True, extra="allow")


class Step(_Record):
    """What an arm was asked for in all, from one run on."""

    budget: int | None
    lengths: tuple[int, ...]
    inputs: int
    shards: int
    began: str | None = None
    ranking: Ranking | None = None  # of a method that has the choice


class Addition(_Record):
    """Pairs that joined a study together. They follow the earlier ones, in shards of their own."""

    rows: int  # with all the earlier ones
    pairs: str  # the digest of those rows
    shard_size: int


class Sample(_Record):
    """A draw of states that joined a calibration. It follows the earlier ones in the same way."""

    rows: int  # the study's first, which it was drawn from
    states: int


class Arm(_Record):
    """One method on one model at one precision: a set of shard files in one table."""

    table: str
    model: str
    revision: str
    precision: str
    method: str
    # The method's own. Those left at their defaults stand apart, outside the arm's identity,
    # so that a release which adds a setting can resume the results of one before it.
    settings: dict[str, Any]
    defaults: dict[str, Any]
    shared: dict[str, Any]  # what all arms of the table must agree on
    shards: int
    inputs: int  # how many pairs, states or texts
    folder: str | None = None  # that the model was loaded from, if it is not on the hub
    # `settings` and `shared` keep the budget, lengths and pairs that the study began with.
    steps: tuple[Step, ...] = ()
    additions: tuple[Addition, ...] = ()
    samples: tuple[Sample, ...] = ()
    behaviour: dict[str, Any] | None = None  # of the model; earlier releases stored none
    reduced: dict[int, int] = {}  # the inputs left to each shard from which some were taken back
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

    @property
    def first_depth(self) -> Depth:
        return Depth(self.settings.get("budget"), tuple(self.shared.get("lengths", ())))

    @property
    def depth(self) -> Depth:
        last = self.steps[-1] if self.steps else None
        return Depth(last.budget, last.lengths) if last else self.first_depth

    @property
    def asked(self) -> Depth:
        """Of each input. A universal prompt's inputs are the lengths themselves."""
        return Depth(self.budget) if self.table == "universal" else self.depth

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
    def limits(self) -> dict[str, bool]:
        """What its prompts may hold. One that may not overlap the target cannot echo it."""
        overlap = self.settings.get("overlap", True)
        return {"echo": overlap and self.settings.get("echo", True), "overlap": overlap}

    @property
    def main_table(self) -> str:
        """The table whose `shared` settings it has."""
        return "outcomes" if self.table in FOLLOW_UPS else self.table

    def file(self, shard: int, companion: str | None = None) -> str:
        return f"{companion or self.table}/{self.stem}-{shard:05}.parquet"

    def differences(self, stored: "Arm") -> Iterator[str]:
        """Why this arm cannot stand beside a stored one."""
        if self.model == stored.model and self.revision != stored.revision:
            yield f"the revision of {self.model} was {stored.revision} and is now {self.revision}"
        elif self.model == stored.model and self.behaviour:
            yield from _changed_behaviour(stored.behaviour, self.behaviour, self.model)
        if self.main_table == stored.main_table:
            yield from _changes(stored.shared, self.shared, "")
        elif "pairs" in self.shared.keys() & stored.shared.keys():
            yield f"its pairs are those of the table {stored.table}"
        if (self.table, self.method) == (stored.table, stored.method):
            new = self.defaults | self.settings
            old = self.defaults | stored.defaults | stored.settings
            yield from _changes(old, new, f" of {self.method}")


def framing_of(arm: Arm) -> Framing:
    stored = arm.shared | arm.settings
    return Framing(**{key: stored[key] for key in Framing.model_fields if key in stored})


class Manifest(_Record):
    format_version: int = FORMAT_VERSION
    arms: tuple[Arm, ...]
    auto_precision: dict[str, str] = {}  # what `auto` came to mean, by model
    libraries: tuple[dict[str, str], ...] = ()  # each set of versions that has added to the results
    checksums: dict[str, str] = {}  # the SHA-256 of each input that is kept beside the results

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format_version"] <= FORMAT_VERSION:
                return cls.model_validate(fields)
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{name} is damaged, or is not ours ({gist(error)}). If it is ours, delete it and "
                "run one of the study's commands again: finished shards are found and kept."
            ) from None
        raise InputError(
            f"{name} has format version {fields['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade llm-reachability."
        )

    def checksums_of(self, name: str) -> list[str]:
        """An input has two while it is being replaced."""
        return self.checksums.get(name, "").split()

    def extended(self, new: "Manifest", begun: Collection[str], name: str) -> "Manifest":
        """This with what is new. Arms whose stems are not in `begun` have no results to protect."""
        wanted = {arm.stem for arm in new.arms}
        if any(arm.table in FOLLOW_UPS for arm in new.arms):  # It takes back none of the study.
            wanted |= {arm.stem for arm in self.arms if arm.table not in FOLLOW_UPS}
        kept = [arm for arm in self.arms if arm.stem in begun or arm.stem in wanted]
        changes = dict.fromkeys(
            change for arm in new.arms for stored in kept for change in arm.differences(stored)
        )
        if changes:
            raise InputError(
                f"{name} holds results that these would not match: {'; '.join(changes)}. "
                "Undo the change, or give another --out. Budget, lengths, pairs, models, "
                "precisions and methods can be added, a method with other settings or texts under "
                "a label of its own."
            )
        arms = {arm.stem: arm for arm in (*kept, *new.arms)}
        libraries = (*self.libraries, *(v for v in new.libraries if v not in self.libraries))
        return self.model_copy(
            update={
                "format_version": FORMAT_VERSION,
                "arms": tuple(arms.values()),
                "auto_precision": self.auto_precision | new.auto_precision,
                "libraries": libraries,
                "checksums": self.checksums | new.checksums,
            }
        )


def _changed_behaviour(old: dict[str, Any] | None, new: dict[str, Any], name: str) -> Iterator[str]:
    """`ModelInfo.behaviour` gives both. A hook that leaves the logits as they were is no change."""
    if old is None:
        if new.get("hooked"):
            yield f"{name} has a hook, and an earlier release recorded none"
        return
    rounding = max(each.get("rounding", 0) for each in (old, new))
    logits = zip(old.get("logits", ()), new.get("logits", ()), strict=False)
    if any(abs(was - now) > rounding for was, now in logits):
        yield f"{name} gives other logits from the same weights, as when a hook has changed"
    compared = dict.fromkeys(("logits", "rounding", "hooked"))
    yield from _changes(old | compared, new | compared, f" of {name}")


def _changes(old: dict[str, Any], new: dict[str, Any], owner: str) -> Iterator[str]:
    for key in dict.fromkeys([*old, *new]):
        if old.get(key) != new.get(key):
            was, now = json.dumps(old.get(key)), json.dumps(new.get(key))
            if key == "vocabulary" and old.get(key) and new.get(key):  # It may be thousands long.
                word = min(set(old[key]) ^ set(new[key]))
                was, now = (
                    f"{'with' if word in e[key] else 'without'} {word!r}" for e in (old, new)
                )
            yield f"{key}{owner} was {was} and is now {now}"
