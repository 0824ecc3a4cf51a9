"""Finds the arms that a folder holds and its study.json, if it has one, does not list."""

import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass

from pipeline.core.errors import InputError, RunError
from pipeline.store import legacy
from pipeline.store.folder import MANIFEST, Folder
from pipeline.store.footer import ShardFile
from pipeline.store.manifest import Arm, Manifest
from pipeline.store.schema import COMPANIONS

_SHARD_FILE = re.compile(r"[^/]+/(?P<stem>.*-[0-9a-f]{10})-\d{5,}\.parquet")


@dataclass(frozen=True)
class Inventory:
    manifest: Manifest  # the stored one, with every arm that could be recovered
    begun: set[str]  # the stems that have files
    unlisted: list[str]  # arms whose files do not describe them, in words: only their commands can


def take_inventory(folder: Folder, wanted: Manifest) -> Inventory:
    stored = folder.manifest() or Manifest(arms=())
    begun = _files_by_stem(folder, stored, wanted)
    arms = {arm.stem: arm for arm in stored.arms}
    arms |= {arm.stem: arm for arm in wanted.arms if arm.stem in begun and arm.stem not in arms}
    unlisted: list[tuple[str, ...]] = []  # table, model, precision and method
    for stem in sorted(begun.keys() - arms.keys()):
        table = begun[stem][0].partition("/")[0]
        arm, file = _last_described(folder, begun[stem])
        if arm:
            arms[stem] = arm
        elif file:
            unlisted += [(table, *label) for label in legacy.arms_in(file)]
    for arm in wanted.arms:
        if arm.stem not in begun:
            _refuse_clash(folder, arm, list(arms.values()), unlisted)
    return Inventory(
        stored.model_copy(update={"arms": tuple(arms.values())}),
        set(begun),
        [_in_words(*label) for label in unlisted],
    )


def begun_arms(folder: Folder) -> list[Arm]:
    """Those that have files, and that study.json or their own files describe."""
    if not folder.root.is_folder():
        return []
    found = take_inventory(folder, Manifest(arms=()))
    return [arm for arm in found.manifest.arms if arm.stem in found.begun]


def _last_described(folder: Folder, names: list[str]) -> tuple[Arm | None, ShardFile | None]:
    """The arm as its last step left it, and any one of its files."""
    arm, file = None, None
    for file in filter(None, map(folder.shard_file, names)):
        if (own := file.arm) and (arm is None or len(own.steps) > len(arm.steps)):
            arm = own
    return arm, file


def _files_by_stem(folder: Folder, stored: Manifest, wanted: Manifest) -> dict[str, list[str]]:
    tables = {arm.table for arm in (*stored.arms, *wanted.arms)}
    files = {file for table in tables for file in folder.files(table) if file.endswith(".parquet")}
    if not stored.arms:
        if not all(map(_SHARD_FILE.fullmatch, files)):
            raise InputError(
                f"{folder.root.name} has no {MANIFEST}, and holds Parquet files that this study "
                "did not write. Give another --out."
            )
        for table in folder.subfolders() - tables - set(COMPANIONS):
            with suppress(RunError):  # A folder that may not be listed is someone else's.
                files |= folder.files(table)
    by_stem = defaultdict(list)
    for match in filter(None, map(_SHARD_FILE.fullmatch, sorted(files))):
        by_stem[match["stem"]].append(match.string)
    return by_stem


def _refuse_clash(
    folder: Folder, arm: Arm, listed: list[Arm], unlisted: list[tuple[str, ...]]
) -> None:
    """Files that do not say their settings admit a new arm only where it must agree with them."""
    rivals = [label for label in unlisted if label[0] == arm.table]
    same = [label for label in rivals if label[1:] == (arm.model, arm.precision, arm.method)]
    # The arms of `outcomes` share their pairs and settings, so one that is listed speaks for all.
    unknown = arm.table == "outcomes" and not any(each.table == arm.table for each in listed)
    if clashes := same or (rivals if unknown else []):
        raise InputError(
            f"{folder.root.name} holds {_in_words(*clashes[0])}, which no {MANIFEST} lists and "
            "this command did not write. First run the command that did, or give another --out."
        )


def _in_words(table: str, model: str, precision: str, method: str) -> str:
    return f"{table} of {method} on {model} in {precision}"
