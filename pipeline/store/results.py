"""Reads a folder of results."""

import logging
import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import pyarrow.dataset as ds

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath, is_uri
from pipeline.core.records import Pair
from pipeline.settings.study import Job
from pipeline.store import legacy
from pipeline.store.activity import read_activity
from pipeline.store.folder import MANIFEST, PAIRS, Folder
from pipeline.store.manifest import Arm
from pipeline.store.progress import ArmProgress
from pipeline.store.scan import Scan
from pipeline.store.schema import OUTCOMES

log = logging.getLogger(__name__)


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
        return self.root.retrying(lambda: Scan(self, listed).run())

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
            log.warning(
                "%s lacks %d of its shards%s. Its command, run again, completes it.",
                self.root.name,
                missing,
                f", {damaged} of them damaged" if damaged else "",
            )
        _, changing = read_activity(self) or (None, False)
        sound = _sound(arms_progress).items()
        return {name: self._dataset(name, files, changing=changing) for name, files in sound}

    def outdated_rows(
        self, progress: ArmProgress, pairs: Mapping[str, Pair], model: Any
    ) -> list[str]:
        """Lines on an earlier release's rows that would now come out otherwise."""
        names = list(map(progress.arm.file, sorted(progress.unnamed)))
        files = zip(names, map(self.shard_file, names), strict=True)
        return legacy.outdated_rows(progress.arm, files, pairs, model) if names else []

    def warn_of_damage(self, arms_progress: list[ArmProgress]) -> None:
        """Gives each warning once, however often a command reads the results."""
        for warning in self._damage(arms_progress):
            if warning not in self._warnings:
                self._warnings.add(warning)
                log.warning("%s", warning)

    def _damage(self, arms_progress: list[ArmProgress]) -> Iterator[str]:
        files = [each.arm.file(shard) for each in arms_progress for shard in sorted(each.damaged)]
        files += [each.arm.file(*key) for each in arms_progress for key in each.damaged_companions]
        if files:
            yield (
                f"Damaged shard files: {len(files)}. They are left out, and the study's command, "
                f"run again, redoes them. For one: {(self.root / files[0]).name}"
            )
        if any(progress.pairs_damaged for progress in arms_progress):
            yield (
                f"{(self.root / PAIRS).name} is missing, damaged or another study's. It is left "
                "out, and the study's command, run again, rewrites it."
            )

    def _dataset(self, name: str, files: list[str], *, changing: bool) -> ds.Dataset:
        """Arrow may read a file more than once, so those that a driver may replace are copied."""
        schema, parquet = OUTCOMES if name == "outcomes" else None, ds.ParquetFileFormat()
        if changing and (copies := list(filter(None, map(self.read, files)))):
            fragments = [parquet.make_fragment(pa.py_buffer(data)) for data in copies]
            return ds.FileSystemDataset(fragments, schema or fragments[0].physical_schema, parquet)
        paths = [(self.root / file).path for file in files]
        return self.root.retrying(lambda: ds.dataset(paths, schema, parquet, self.root.system))


def _sound(arms_progress: list[ArmProgress]) -> dict[str, list[str]]:
    """The sound files of each table that has any. A study has `outcomes` even if it has none."""
    files: dict[str, list[str]] = {}
    for progress in arms_progress:
        arm = progress.arm
        if progress.whole or arm.table == "outcomes":
            files.setdefault(arm.table, []).extend(map(arm.file, sorted(progress.whole)))
        for (shard, name), sound in progress.companions.items():
            if sound:
                files.setdefault(name, []).append(arm.file(shard, name))
        if "pairs" in arm.shared and not progress.pairs_damaged:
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
    outcomes = opened.tables().get("outcomes")
    return OUTCOMES.empty_table() if outcomes is None else opened.root.retrying(outcomes.to_table)
