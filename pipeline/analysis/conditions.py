"""Several folders of results, read as the conditions of one study, on the pairs that they share."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from pipeline.analysis.rows import Row, arm_of, grouped, ranges, setting_text, short_names
from pipeline.analysis.schema import Parts
from pipeline.core.errors import InputError
from pipeline.core.records import Pair
from pipeline.goals.registry import GoalSettings
from pipeline.pairs.read import GIVEN_TARGET, NamedColumns
from pipeline.store.arm import Arm
from pipeline.store.inputs import PAIR_COLUMNS, pairs_in
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.registry import kind_of
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results

_LONGEST_VALUE = 40  # characters of a setting, in a label


@dataclass
class Reading:
    """What one folder holds, or several."""

    progress: list[ArmProgress]
    tables: dict[str, Any]
    pairs: dict[str, ds.Dataset] = field(default_factory=dict)  # as given, by condition
    note: str = ""  # on the pairs that are shared


class Conditions:
    """A folder's condition names the settings in which it differs from the others.

    An arm already names its model, precision and method. So folders that differ only in those
    have one condition, and stand as one study that had all of their arms would.
    """

    def __init__(self, folders: Sequence[Results]) -> None:
        self.folders = folders
        self.manifests = [manifest for each in folders if (manifest := each.manifest())]
        self._arms = [list(manifest.arms) for manifest in self.manifests] or [[]]
        if len(folders) > 1:
            _refuse_unfit(folders, self._arms)
            self._arms = [
                [arm.model_copy(update={"condition": label}) for arm in own if _is_of_study(arm)]
                for own, label in zip(self._arms, _labels(folders, self._arms), strict=True)
            ]
        self.arms = [arm for own in self._arms for arm in own]

    @classmethod
    def open(cls, locations: Sequence[str | os.PathLike[str]]) -> Self:
        if not locations:
            raise InputError("The list of folders is empty. Give at least one.")
        return cls([Results.open(each) for each in locations])

    def read(self, arms: Sequence[Arm] | None = None, *, quietly: bool = False) -> Reading:
        """Some of `self.arms`, in that order, or else all. A pair takes its first folder's id."""
        places = {id(arm): place for place, arm in enumerate(self.arms if arms is None else arms)}
        read: dict[str, Reading] = {}
        for folder, own in zip(self.folders, self._arms, strict=True):
            progress = folder.scan(arm for arm in own if id(arm) in places)
            if len(self.folders) == 1 or _searches(each.arm for each in progress):
                read[folder.root.name] = Reading(progress, folder.tables(progress, quietly=quietly))
        whole = _joined(read) if len(self.folders) > 1 else read.popitem()[1]
        if "pairs" in whole.tables and not whole.pairs:
            whole.pairs[""] = whole.tables["pairs"]
        whole.progress.sort(key=lambda each: places[id(each.arm)])
        return whole


def _is_of_study(arm: Arm) -> bool:
    return kind_of(arm).origin is OUTCOMES


def _searches(arms: Iterable[Arm]) -> list[Arm]:
    return [arm for arm in arms if kind_of(arm) is OUTCOMES]


def _refuse_unfit(folders: Sequence[Results], arms: list[list[Arm]]) -> None:
    roots = [folder.root for folder in folders]
    places = [os.path.realpath(root.path) if root.is_local else root.name for root in roots]
    for root, place, own in zip(roots, places, arms, strict=True):
        if places.count(place) > 1:
            raise InputError(f"{root.name} is named twice. Name each folder once.")
        if not _searches(own):
            raise InputError(
                f"{root.name} holds no outcomes, and only those of `reach run` can be compared. "
                "Leave it out, and give it a report of its own."
            )


def _settings(arm: Arm) -> dict[tuple[str, str], Any]:
    """By name and owner. A method's settings are compared only with those of the same method."""
    study = {
        name: arm.question.get(name, f.default) for name, f in GoalSettings.model_fields.items()
    }
    study["goal"] = study.pop("own_goal") and arm.goal.name
    study |= arm.framing.model_dump(mode="json") | {"typed_only": arm.typed_only, "seed": arm.seed}
    own = arm.method_settings | {"overlap": arm.overlap}
    own |= {"budget": arm.budget, "lengths": ranges(arm.lengths)}
    return (
        {(name, ""): value for name, value in study.items()}
        | {(name, arm.method): value for name, value in own.items()}
        | {("revision", arm.model): arm.revision.removeprefix("sha256:")[:10]}
    )


def _labels(folders: Sequence[Results], arms: list[list[Arm]]) -> list[str]:
    """Where the settings leave two folders with one label, their names tell them apart."""
    settings = [{k: v for a in _searches(own) for k, v in _settings(a).items()} for own in arms]
    differing = dict.fromkeys(
        key[0]
        for own in settings
        for key, value in own.items()
        if any(other.get(key, value) != value for other in settings)
    )
    entries: list[Row] = []
    for folder, own, own_arms in zip(folders, settings, arms, strict=True):
        values = {name: [v for (n, _), v in own.items() if n == name] for name in differing}
        # Settings that are not in use go unsaid, but for one if there is nothing else to say.
        said = [name for name in values if values[name] not in ([], [None])] or list(values)[:1]
        texts = {name: dict.fromkeys(map(_brief, values[name])) for name in said if values[name]}
        entries.append(
            {
                "folder": folder.root.name,
                "label": ", ".join(f"{name}: {' / '.join(each)}" for name, each in texts.items()),
                "in_full": frozenset((n, json.dumps(v)) for n in values for v in values[n]),
                "arms": [arm_of(vars(arm)) for arm in _searches(own_arms)],
            }
        )
    names = short_names(entry["folder"] for entry in entries)
    for label, alike in grouped(entries, lambda entry: entry["label"]).items():
        keys = [key for entry in alike for key in entry["arms"]]
        is_one = len({entry["in_full"] for entry in alike}) == 1 and len(set(keys)) == len(keys)
        if not is_one or (differing and not label):
            for entry in alike:
                entry["label"] += f"{', ' * bool(label)}folder: {names[entry['folder']]}"
    return [entry["label"] for entry in entries]


def _brief(value: Any) -> str:
    text, half = "none" if value is None else setting_text(value), _LONGEST_VALUE // 2
    return text if len(text) <= _LONGEST_VALUE else f"{text[:half]}…{text[1 - half :]}"


def _joined(read: dict[str, Reading]) -> Reading:
    firsts = [_searches(progress.arm for progress in each.progress)[0] for each in read.values()]
    named = [NamedColumns.of(arm.framing, arm.goal) for arm in firsts]
    common = NamedColumns(
        tuple(name for name in named[0].cells if all(name in each.cells for each in named)),
        named[0].answers if len({each.answers for each in named}) == 1 else None,
    )

    def matched(*, as_given: bool) -> tuple[list[Any], list[dict[Any, str]]]:
        ids = [_ids_by_content(each.tables, common, as_given) for each in read.values()]
        return [key for key in ids[0] if all(key in own for own in ids)], ids

    shared, ids = matched(as_given=True)
    if len(shared) < min(map(len, ids)):  # One file may hold the spaces that another was given.
        shared, ids = max((shared, ids), matched(as_given=False), key=lambda each: len(each[0]))
    sizes = ", ".join(f"{len(own):,} in {name}" for name, own in zip(read, ids, strict=True))
    if not shared:
        cells = "".join(f" and {name!r}" for name in common.names)
        raise InputError(
            f"These folders have no pair in common. Of the pairs with results ({sizes}), none has "
            f"the same state and target{cells} in all. Run each study on the same --pairs."
        )
    note = (
        f"Everything here is about the pairs that the folders share: {len(shared):,}, of {sizes}."
    )
    whole = Reading([], {}, note=note)
    for each, arm, own in zip(read.values(), firsts, ids, strict=True):
        columns = {"own_id": [own[k] for k in shared], "pair_id": [ids[0][k] for k in shared]}
        renaming = pa.table(columns | {"condition": [arm.condition] * len(shared)})
        whole.progress += each.progress
        for name in each.tables.keys() - {"pairs"}:
            whole.tables.setdefault(name, Parts()).append((each.tables[name], renaming))
        if "pairs" in each.tables:
            given = each.tables["pairs"].to_table()
            rows = {pair_id: row for row, pair_id in enumerate(given["pair_id"].to_pylist())}
            given = given.take([rows[own[key]] for key in shared]).drop_columns("pair_id")
            pairs = ds.dataset(given.append_column("pair_id", renaming["pair_id"]))
            whole.tables.setdefault("pairs", pairs)
            whole.pairs.setdefault(arm.condition, pairs)
    return whole


def _ids_by_content(
    tables: dict[str, ds.Dataset], named: NamedColumns, as_given: bool
) -> dict[Any, str]:
    """Of the pairs that have results. Equal ones are numbered, so that each meets one other."""
    rows = tables[OUTCOMES.name].to_batches(PAIR_COLUMNS, filter=ds.field("k") == 0)
    posed = {p.pair_id: p for batch in rows for p in pairs_in(pa.Table.from_batches([batch]))}
    given: Iterable[Pair] = posed.values()
    if "pairs" in tables:
        table = tables["pairs"].to_table()
        if as_given and GIVEN_TARGET in table.column_names:
            targets = pc.coalesce(table[GIVEN_TARGET].cast(table["target"].type), table["target"])
            table = table.drop_columns("target").append_column("target", targets)
        given = named.pairs_in(table)
    ids, seen = {}, Counter[Any]()
    for pair in sorted(given, key=lambda each: (len(each.pair_id), each.pair_id)):
        if read := posed.get(pair.pair_id):
            state = _side(pair.state or read.state, read.state_ids)
            target = _side(pair.target or read.target, read.target_ids)
            content = state, target, frozenset(each.lstrip() for each in pair.answers), pair.cells
            seen[content] += 1
            ids[content, seen[content]] = pair.pair_id
    return ids


def _side(text: str | None, ids: Sequence[int] | None) -> str | tuple[int, ...]:
    """Tokenizers may differ, so ids count only where no text says what they are."""
    return text if text and "\N{REPLACEMENT CHARACTER}" not in text else tuple(ids or ())
