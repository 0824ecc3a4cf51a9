"""Reads a folder of results."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, is_uri
from pipeline.settings.study import Job
from pipeline.store import legacy
from pipeline.store.activity import read_activity
from pipeline.store.arm import Arm
from pipeline.store.folder import MANIFEST, PAIRS, Folder
from pipeline.store.inputs import PAIR_COLUMNS
from pipeline.store.kinds.calibration import strata_ends
from pipeline.store.kinds.kind import FollowUp
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.registry import kind_named, kind_of
from pipeline.store.progress import COLUMNS, ArmProgress, StoredShard, commands_of, of_kind

log = logging.getLogger(__name__)

_Found = tuple[StoredShard, dict[str, str]]  # with the inputs that other shards must not hold


class Results(Folder):
    def __init__(self, root: StoragePath) -> None:
        super().__init__(root)
        self._warnings: set[str] = set()

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        results = cls(StoragePath.of(location))
        if results.manifest() is None:
            raise InputError(
                f"{results.root.name} holds no results: it has no {MANIFEST}. "
                "Give the folder that `reach run` printed."
            )
        return results

    def scan(self, arms: Iterable[Arm] | None = None) -> list[ArmProgress]:
        """Reads and checks every file of these arms, by default of all."""
        if arms is None:
            manifest = self.manifest()
            arms = manifest.arms if manifest else ()
        listed = list(arms)
        return self.root.retrying(lambda: self._mark_stale(Scan(self, listed).run()))

    def _mark_stale(self, scanned: list[ArmProgress]) -> list[ArmProgress]:
        """Compares each follow-up's arm with the arms that it was made from."""
        begun = [each for each in scanned if each.whole and each.kind.source]
        if not begun or not (manifest := self.manifest()):
            return scanned
        stems, pairs = {each.arm.stem for each in scanned}, self.pair_ids()
        wanted = {each.kind.source for each in begun}
        others = [arm for arm in manifest.arms if kind_of(arm) in wanted and arm.stem not in stems]
        every = scanned + Scan(self, others).run()
        for kind in (kind for kind in {each.kind for each in begun} if isinstance(kind, FollowUp)):
            ties = {kind.tie(each.arm) for each in of_kind(begun, kind)}
            bases: dict[object, set[Any]] = {tie: set() for tie in ties}
            for source in of_kind(every, kind.origin):
                if kind.tie(source.arm) in ties:
                    bases[kind.tie(source.arm)] |= kind.basis(self.rows(source))
            for each in of_kind(begun, kind):
                basis = bases[kind.tie(each.arm)]
                each.changed = kind.changed(each.arm, self.rows(each), basis, pairs)
        return scanned

    def pair_ids(self) -> list[str]:
        data = self.read(PAIRS)
        return (
            pq.read_table(pa.BufferReader(data), columns=["pair_id"])[0].to_pylist() if data else []
        )

    def tables(
        self, arms_progress: list[ArmProgress] | None = None, *, quietly: bool = False
    ) -> dict[str, ds.Dataset]:
        """Every table by name, made of sound files alone.

        Warns of damage and, unless `quietly`, of missing shards.
        """
        arms_progress = self.scan() if arms_progress is None else arms_progress
        self.warn_of_damage(arms_progress)
        if not quietly and (missing := sum(len(progress.missing) for progress in arms_progress)):
            damaged = sum(len(progress.damaged) for progress in arms_progress)
            of_them = f", {damaged} of them damaged" if damaged else ""
            commands = commands_of(each for each in arms_progress if each.missing)
            self._warn_once(
                f"{self.root.name} lacks {missing} of its shards{of_them}. To complete it, run "
                f"{commands} again."
            )
        _, changing = read_activity(self) or (None, False)
        sound = _sound(arms_progress).items()
        tables = {name: self._dataset(name, files, changing=changing) for name, files in sound}
        # What the views need to know of the arms, and their rows do not say.
        arms = [each.arm for each in arms_progress if each.kind.has_outcomes]
        if not all(arm.echo for arm in arms):
            tables["limits"] = _listing(arms)
        if stale := [each.arm for each in arms_progress if each.changed]:
            tables["stale"] = _listing(stale)
        if (ends := strata_ends(arms)) and (ids := self.pair_ids()) and ends[0] < len(ids):
            strata = np.searchsorted(ends, np.arange(len(ids)), "right")
            tables["strata"] = ds.dataset(pa.table({"pair_id": ids, "stratum": strata}))
        return tables

    def rows(self, progress: ArmProgress, shards: Iterable[int] | None = None) -> ds.Dataset:
        """One arm's, from its sound files or from some of them."""
        files = list(map(progress.arm.file, sorted(progress.whole) if shards is None else shards))
        return self._dataset(progress.arm.table, files, changing=self._has_driver)

    @cached_property
    def _has_driver(self) -> bool:
        return (read_activity(self) or (None, False))[1]

    def warn_of_damage(self, arms_progress: list[ArmProgress]) -> None:
        for warning in self._damage(arms_progress):
            self._warn_once(warning)

    def _warn_once(self, warning: str) -> None:
        """However often a command reads the results."""
        if warning not in self._warnings:
            self._warnings.add(warning)
            log.warning("%s", warning)

    def _damage(self, arms_progress: list[ArmProgress]) -> Iterator[str]:
        files = [each.arm.file(shard) for each in arms_progress for shard in sorted(each.damaged)]
        files += [each.arm.file(*key) for each in arms_progress for key in each.damaged_companions]
        if files:
            commands = commands_of(e for e in arms_progress if e.damaged or e.damaged_companions)
            yield (
                f"Damaged shard files: {len(files)}. They are left out. To redo them, run "
                f"{commands} again. For one: {(self.root / files[0]).name}"
            )
        if any(progress.pairs_damaged for progress in arms_progress):
            yield (
                f"{(self.root / PAIRS).name} is missing, damaged or another study's. It is left "
                "out, and the study's command, run again, rewrites it."
            )

    def _dataset(self, name: str, files: list[str], *, changing: bool) -> ds.Dataset:
        """Arrow may read a file more than once, so those that a driver may replace are copied."""
        schema, parquet = kind_named(name).schema, ds.ParquetFileFormat()
        if changing and (copies := list(filter(None, map(self.read, files)))):
            fragments = [parquet.make_fragment(pa.py_buffer(data)) for data in copies]
            return ds.FileSystemDataset(fragments, schema or fragments[0].physical_schema, parquet)
        paths = [(self.root / file).path for file in files]
        return self.root.retrying(lambda: ds.dataset(paths, schema, parquet, self.root.system))


def _listing(arms: Sequence[Arm]) -> ds.Dataset:
    names = "table_name", "model", "precision", "method", "echo", "overlap"
    rows = [
        (arm.table, arm.model, arm.precision, arm.method, arm.echo, arm.overlap) for arm in arms
    ]
    return ds.dataset(pa.table(list(zip(*rows, strict=True)), names))


def _sound(arms_progress: list[ArmProgress]) -> dict[str, list[str]]:
    """The sound files of each table that has any. A study has `outcomes` even if it has none."""
    files: dict[str, list[str]] = {}
    for progress in arms_progress:
        arm = progress.arm
        if progress.whole or progress.kind is OUTCOMES:
            files.setdefault(arm.table, []).extend(map(arm.file, sorted(progress.whole)))
        for (shard, name), sound in progress.companions.items():
            if sound:
                files.setdefault(name, []).append(arm.file(shard, name))
        if arm.first_pairs and not progress.pairs_damaged:
            files["pairs"] = [PAIRS]
    return files


def results_of(job: Job, default: str) -> Results:
    out = job.out or default
    # Ray deletes the copy of a job's working folder, and whatever was written into it.
    in_job_folder = {"runtime_resources", "working_dir_files"} <= set(Path.cwd().parts)
    if in_job_folder and not is_uri(out) and not Path(out).expanduser().is_absolute():
        out = str(Path.home() / "llm-reachability" / out)
        log.warning("Ray will delete this job's folder, so the results go to %s.", out)
    return Results(StoragePath.of(out))


def load_outcomes(results: str | os.PathLike[str]) -> pa.Table:
    """The `outcomes` table of a study, finished or not. `.to_pandas()` makes it a data frame."""
    opened = Results.open(results)
    outcomes = opened.tables().get(OUTCOMES.name)
    return (
        OUTCOMES.schema.empty_table()
        if outcomes is None
        else opened.root.retrying(outcomes.to_table)
    )


class Scan:
    def __init__(self, folder: Folder, arms: Sequence[Arm]) -> None:
        self._folder, self._arms = folder, arms
        tables = {kind.name for arm in arms for kind in (kind_of(arm), *kind_of(arm).companions)}
        self._present = {file for table in tables for file in folder.files(table)}
        self._study = next(filter(None, (arm.first_pairs for arm in arms)), None)
        self._pairs = self._open_pairs()

    def run(self) -> list[ArmProgress]:
        with ThreadPoolExecutor(2 if self._folder.root.is_local else 16) as threads:
            return [self._progress(arm, threads) for arm in self._arms]

    def _progress(self, arm: Arm, threads: ThreadPoolExecutor) -> ArmProgress:
        progress = ArmProgress(arm, pairs_damaged=bool(arm.first_pairs) and self._pairs is None)
        shards = [shard for shard in range(arm.shards) if arm.file(shard) in self._present]
        inputs = {}
        for shard, found in zip(shards, threads.map(partial(self._read, arm), shards), strict=True):
            if found:
                progress.count(shard, found[0])
                inputs[shard] = found[1]
        if unnamed := progress.unnamed:
            progress.forget(legacy.at_odds(arm, inputs) & unnamed)
        progress.damaged = set(shards) - progress.whole

        keys = [(n, kind.name) for n in sorted(progress.whole) for kind in progress.kind.companions]
        files = {key: arm.file(*key) for key in keys if arm.file(*key) in self._present}
        sound = threads.map(self._is_sound_companion, files.values())
        progress.companions = dict(zip(files, sound, strict=True))
        return progress

    def _read(self, arm: Arm, shard: int) -> _Found | None:
        file = self._folder.shard_file(arm.file(shard))
        if file is None or not (file.name or legacy.fits(file, arm, shard, self._sharded_pairs)):
            return None
        kind = kind_of(arm)
        stored = StoredShard.of(
            kind,
            file.read(*{kind.key, *COLUMNS}),
            legacy.footer_of(file, arm),
            recorded=bool(file.name),
        )
        settled = arm.first_pairs and (file.name or self._pairs)
        return stored, {} if settled else legacy.inputs_in(file)

    def _is_sound_companion(self, name: str) -> bool:
        file = self._folder.shard_file(name)
        return file is not None and file.name == name

    def _open_pairs(self) -> pq.ParquetFile | None:
        manifest = self._folder.manifest() if self._study else None
        if not self._study or not manifest:
            return None
        return self._folder.pairs(self._study, manifest.checksums_of(PAIRS))

    @cached_property
    def _sharded_pairs(self) -> legacy.ShardedPairs | None:
        if not self._study or not self._pairs:
            return None
        first = next(arm for arm in self._arms if arm.additions).additions[0]
        return legacy.ShardedPairs(self._pairs.read(PAIR_COLUMNS)[: first.rows], first.shard_size)
