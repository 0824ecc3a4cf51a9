"""Adds to a folder of results without ever harming what it holds."""

import hashlib
import logging
import re
import uuid
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType
from typing import Any

import pyarrow as pa

from pipeline.core.errors import InputError, RunError
from pipeline.store import legacy
from pipeline.store.arm import Arm
from pipeline.store.atomic import delete, write
from pipeline.store.checksum import with_checksum
from pipeline.store.folder import MANIFEST, Folder
from pipeline.store.footer import Footer, ShardFile, serialise
from pipeline.store.kinds.kind import TableKind
from pipeline.store.kinds.registry import KINDS, kind_of
from pipeline.store.manifest import Manifest
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results

log = logging.getLogger(__name__)

_NOTHING: Mapping[str, Any] = MappingProxyType({})

_SHARD_FILE = re.compile(r"[^/]+/(?P<stem>.*-[0-9a-f]{10})-\d{5,}\.parquet")


def preview(results: Results, wanted: Manifest) -> Manifest:
    """The manifest that the results would have with these arms. Refuses arms that do not fit."""
    found = take_inventory(results, wanted)
    return found.manifest.extended(wanted, found.begun, results.root.name)


class Writer:
    def __init__(
        self,
        results: Results,
        wanted: Manifest,
        inputs: dict[str, pa.Table],
        check_lock: Callable[[], None] = lambda: None,
    ) -> None:
        """`inputs` are files to keep beside the results, by name."""
        self._results, self._wanted, self._inputs = results, wanted, inputs
        self._check_lock = check_lock

    def register(self) -> None:
        root, found = self._results.root, take_inventory(self._results, self._wanted)
        inputs = {name: with_checksum(table) for name, table in self._inputs.items()}
        checksums = {name: hashlib.sha256(data).hexdigest() for name, data in inputs.items()}
        wanted = self._wanted.model_copy(update={"checksums": checksums})
        manifest = found.manifest.extended(wanted, found.begun, root.name)
        for name, data in inputs.items():
            if not self._may_write(name, data, found.manifest):
                raise InputError(f"{(root / name).name} would be overwritten. Give another --out.")
            self._replace_input(name, data, checksums[name], found.manifest)
        self._write_manifest(manifest)
        if found.unlisted:
            log.warning(
                "%s also holds %s. These are left out until their own commands are run again, "
                "which find and keep their shards.",
                root.name,
                "; ".join(found.unlisted),
            )

    def commit(
        self,
        arm: Arm,
        shard: int,
        table: pa.Table,
        footer: Footer | None = None,
        *,
        companions: Mapping[str, pa.Table] = _NOTHING,
        fresh: bool = True,
    ) -> None:
        """Stores a shard, in place of any earlier file. Its own file is written last.

        A `fresh` one owes nothing to an earlier file, whose companions are therefore deleted.
        """
        footer = footer or Footer()
        for name in (
            {kind.name for kind in kind_of(arm).companions} - companions.keys() if fresh else ()
        ):
            self._write(arm.file(shard, name), None)
        files = {
            arm.file(shard, n): (rows, Footer(footer.provenance)) for n, rows in companions.items()
        }
        files[arm.file(shard)] = table, footer
        for file, (rows, own) in files.items():
            self._write(file, serialise(rows, file, arm, own))

    def _write(self, file: str, data: bytes | None) -> None:
        """None deletes it. The lock is checked again after any outage that is waited out."""

        def change() -> None:
            self._check_lock()
            path = self._results.root / file
            return delete(path) if data is None else write(path, data)

        self._results.root.retrying(change)

    def remove(self, arm: Arm, shard: int) -> None:
        self._write(arm.file(shard), None)

    def set_aside(self, progress: ArmProgress) -> None:
        """Moves damaged files out of their tables, where one would break every plain reader."""
        for shard in sorted(progress.damaged):
            self._move_aside(progress.arm.file(shard))
        progress.damaged.clear()
        if companions := progress.damaged_companions:
            for key in companions:
                self._move_aside(progress.arm.file(*key))
            progress.forget({shard for shard, _ in companions})

    def _replace_input(self, name: str, data: bytes, checksum: str, stored: Manifest) -> None:
        """Wherever this is killed, study.json vouches for the file that is there."""
        before = stored.checksums_of(name)
        if before and checksum not in before:
            both = stored.checksums | {name: " ".join([*before, checksum])}
            self._write_manifest(stored.model_copy(update={"checksums": both}))
        self._write(name, data)

    def _write_manifest(self, manifest: Manifest) -> None:
        self._write(MANIFEST, manifest.serialised())

    def _move_aside(self, file: str) -> None:
        path = self._results.root / file
        aside = f"damaged/{Path(file).stem}.{uuid.uuid4().hex[:6]}"
        log.warning("%s is damaged. It is moved to %s and redone.", path.name, aside)
        if (data := self._results.read_unchecked(file)) is not None:
            self._write(aside, data)
        self._write(file, None)

    def _may_write(self, name: str, data: bytes, stored: Manifest) -> bool:
        """Whether an input's file is free, or belongs to a study that is known to be here."""
        if any(arm.first_pairs for arm in stored.arms):
            return True
        return self._results.read_unchecked(name) in (None, data)


@dataclass(frozen=True)
class Inventory:
    manifest: Manifest  # the stored one, with every arm that could be recovered
    begun: set[str]  # the stems that have files
    unlisted: list[str]  # arms whose files do not describe them, in words: only their commands can


def take_inventory(folder: Folder, wanted: Manifest) -> Inventory:
    """Also finds the arms that a folder holds and its study.json, if it has one, does not list."""
    stored = folder.manifest() or Manifest(arms=())
    begun = _files_by_stem(folder, stored, wanted)
    arms = {arm.stem: arm for arm in stored.arms}
    arms |= {arm.stem: arm for arm in wanted.arms if arm.stem in begun and arm.stem not in arms}
    vocabularies = Manifest(arms=(*stored.arms, *wanted.arms)).words()
    unlisted: list[tuple[str, ...]] = []  # table, model, precision and method
    for stem in sorted(begun.keys() - arms.keys()):
        table = begun[stem][0].partition("/")[0]
        arm, file = _last_described(folder, begun[stem])
        if arm and (arm := arm.with_words(vocabularies)):
            arms[stem] = arm
        elif file:
            unlisted += [(table, *label) for label in legacy.arms_in(file)]
    for arm in wanted.arms:
        if arm.stem not in begun:
            legacy.refuse_clash(folder.root.name, arm, list(arms.values()), unlisted)
    return Inventory(
        stored.model_copy(update={"arms": tuple(arms.values())}),
        set(begun),
        [legacy.in_words(*label) for label in unlisted],
    )


def begun_arms(folder: Folder, kind: TableKind | None = None) -> list[Arm]:
    """Those that have files, and that study.json or their own files describe."""
    if not folder.root.is_folder():
        return []
    found = take_inventory(folder, Manifest(arms=()))
    return [
        arm
        for arm in found.manifest.arms
        if arm.stem in found.begun and kind in (None, kind_of(arm))
    ]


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
        companions = {each.name for kind in KINDS.values() for each in kind.companions}
        for table in folder.subfolders() - tables - companions:
            with suppress(RunError):  # A folder that may not be listed is someone else's.
                files |= folder.files(table)
    by_stem = defaultdict(list)
    for match in filter(None, map(_SHARD_FILE.fullmatch, sorted(files))):
        by_stem[match["stem"]].append(match.string)
    return by_stem
