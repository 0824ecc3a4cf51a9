"""study.json: what a folder of results holds, and what may be added to it."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

from pydantic import Field

from pipeline.core.errors import InputError, gist
from pipeline.store.arm import Arm, Record
from pipeline.store.kinds.registry import kind_of

FORMAT_VERSION = 3


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    arms: tuple[Arm, ...]
    auto_precision: dict[str, str] = Field(default={})  # what `auto` came to mean, by model
    libraries: tuple[dict[str, str], ...] = ()  # each set of versions that has added to the results
    checksums: dict[str, str] = Field(default={})  # the SHA-256 of each input that is kept

    @classmethod
    def parse(cls, data: bytes, name: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format_version"] <= FORMAT_VERSION:
                words = fields.pop("vocabularies", {})
                arms = [Arm.model_validate(arm).with_words(words) for arm in fields["arms"]]
                return cls.model_validate(fields | {"arms": arms})
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"{name} is damaged, or is not ours ({gist(error)}). If it is ours, delete it and "
                "run one of the study's commands again: finished shards are found and kept."
            ) from None
        raise InputError(
            f"{name} has format version {fields['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade llm-reachability."
        )

    def serialised(self) -> bytes:
        arms = tuple(arm.without_words() for arm in self.arms)
        stored = self.model_copy(update={"arms": arms, "vocabularies": self.words()})
        return stored.model_dump_json(indent=2).encode() + b"\n"

    def words(self) -> dict[str, list[str]]:
        return {digest: words for arm in self.arms for digest, words in arm.words.items()}

    def checksums_of(self, name: str) -> list[str]:
        """An input has two while it is being replaced."""
        return self.checksums.get(name, "").split()

    def extended(self, new: "Manifest", begun: Collection[str], name: str) -> "Manifest":
        """This with what is new. Arms whose stems are not in `begun` have no results to protect."""
        wanted = {arm.stem for arm in new.arms}
        if any(kind_of(arm).source for arm in new.arms):  # It takes back none of the study.
            wanted |= {arm.stem for arm in self.arms if not kind_of(arm).source}
        kept = [arm for arm in self.arms if arm.stem in begun or arm.stem in wanted]
        changes = dict.fromkeys(_differences(new.arms, [arm for arm in kept if arm.stem in begun]))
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


def _differences(arms: Iterable[Arm], stored: Sequence[Arm]) -> Iterator[str]:
    """Why these cannot stand beside the stored arms, of which one speaks for all that are alike."""
    by_model: dict[str, dict[str, Arm]] = defaultdict(dict)
    for arm in stored:  # Those of an earlier release have no digests.
        by_model[arm.model][str(arm.digests)] = arm
    by_kind = {kind_of(arm).origin: arm for arm in stored}
    by_method = {(arm.table, arm.method): arm for arm in stored}
    for arm in arms:
        for alike in by_model[arm.model].values():
            yield from changed_model(alike, arm.revision, arm.behaviour, arm.digests)
        for kind, alike in by_kind.items():
            if kind is kind_of(arm).origin:
                yield from _changes(alike.shared, arm.shared, "")
            elif arm.first_pairs and alike.first_pairs:
                yield f"its pairs are those of the table {kind.name}"
        if old := by_method.get((arm.table, arm.method)):
            before = arm.defaults | old.defaults | old.settings
            yield from _changes(before, arm.defaults | arm.settings, f" of {arm.method}")


def changed_model(
    arm: Arm, revision: str, behaviour: dict[str, Any] | None, digests: Mapping[str, str]
) -> Iterator[str]:
    if arm.revision != revision:
        yield f"the revision of {arm.model} was {arm.revision} and is now {revision}"
        return
    if behaviour:
        yield from _changed_behaviour(arm.behaviour, behaviour, arm.model)
    for subject in sorted(arm.digests.keys() & digests.keys()):
        if arm.digests[subject] != digests[subject]:
            yield f"{subject} has changed since {arm.model} was searched"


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
