"""Reads a folder of results."""

import logging
import os
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Self

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from pyarrow import fs

from pipeline.errors import InputError, RunError, gist
from pipeline.files import Place
from pipeline.store.manifest import Arm, Manifest
from pipeline.store.schema import OUTCOMES
from pipeline.store.seal import is_whole
from pipeline.store.tally import COLUMNS, Tally

log = logging.getLogger(__name__)

MANIFEST, PAIRS, REPORT = "study.json", "pairs.parquet", "report.html"


@dataclass
class Standing:
    """How far one arm has come."""

    arm: Arm
    whole: set[int]
    damaged: set[int]
    tally: Tally

    @property
    def missing(self) -> list[int]:
        return [shard for shard in range(self.arm.shards) if shard not in self.whole]

    @property
    def complete(self) -> bool:
        return not self.missing and not self.tally.errors


class Results:
    def __init__(self, place: Place) -> None:
        self.place = place

    @classmethod
    def open(cls, location: str | os.PathLike[str]) -> Self:
        results = cls(Place.of(location))
        if results.manifest() is None:
            raise InputError(
                f"{results.place.name} holds no results: it has no {MANIFEST}. "
                "Give the folder that `reach run` printed."
            )
        return results

    def manifest(self) -> Manifest | None:
        place = self.place / MANIFEST
        try:
            return Manifest.parse(place.read(), place.name)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"{place.name} cannot be read: {gist(error)}.") from None

    def files(self, table: str) -> set[str]:
        """Paths from the results' folder."""
        selector = fs.FileSelector((self.place / table).path, allow_not_found=True)
        try:
            return {
                f"{table}/{info.base_name}" for info in self.place.system.get_file_info(selector)
            }
        except OSError as error:
            raise RunError(f"{self.place.name} cannot be listed: {gist(error)}.") from None

    def read(self, file: str) -> bytes | None:
        """A Parquet file, or None if it is damaged."""
        place = self.place / file
        try:
            data = place.read()
        except OSError as error:  # This says nothing about the file, which must not be redone.
            raise RunError(f"{place.name} cannot be read: {gist(error)}.") from None
        return data if is_whole(data) else None

    def survey(self, arms: Iterable[Arm] | None = None) -> list[Standing]:
        """Reads and checks every shard file of these arms, by default of all."""
        if arms is None:
            manifest = self.manifest()
            arms = manifest.arms if manifest else ()
        standings = [Standing(arm, set(), set(), Tally()) for arm in arms]
        present = {f for table in {s.arm.table for s in standings} for f in self.files(table)}
        with ThreadPoolExecutor(2 if self.place.is_local else 16) as threads:
            for standing in standings:
                arm = standing.arm
                shards = [shard for shard in range(arm.shards) if arm.file(shard) in present]
                tallies = threads.map(self._tally, map(arm.file, shards))
                for shard, tally in zip(shards, tallies, strict=True):
                    (standing.damaged if tally is None else standing.whole).add(shard)
                    standing.tally.add(tally or Tally())
        return standings

    def tables(
        self, standings: list[Standing] | None = None, *, quietly: bool = False
    ) -> dict[str, ds.Dataset]:
        """Every table by name, made of whole files alone. Warns if any are missing."""
        standings = self.survey() if standings is None else standings
        paths: dict[str, list[str]] = {standing.arm.table: [] for standing in standings}
        for standing in standings:
            files = map(standing.arm.file, sorted(standing.whole))
            paths[standing.arm.table] += [(self.place / file).path for file in files]
        if not quietly and (missing := sum(len(standing.missing) for standing in standings)):
            damaged = sum(len(standing.damaged) for standing in standings)
            log.warning(
                "%s lacks %d of its shards%s. Its command, run again, completes it.",
                self.place.name,
                missing,
                f", {damaged} of them damaged" if damaged else "",
            )
        pairs = self.place / PAIRS
        if pairs.info().is_file and self.read(PAIRS) is not None:
            paths["pairs"] = [pairs.path]
        return {
            name: ds.dataset(
                files, OUTCOMES if name == "outcomes" else None, "parquet", self.place.system
            )
            for name, files in paths.items()
            if files or name == "outcomes"
        }

    def _tally(self, file: str) -> Tally | None:
        data = self.read(file)
        if data is None:
            return None
        stored = pq.ParquetFile(pa.BufferReader(data))
        return Tally.of(
            stored.read([name for name in COLUMNS if name in stored.schema_arrow.names])
        )


def load_outcomes(results: str | os.PathLike[str]) -> pa.Table:
    """The `outcomes` table of a study, finished or not. `.to_pandas()` makes it a data frame."""
    tables = Results.open(results).tables()
    return tables["outcomes"].to_table() if "outcomes" in tables else OUTCOMES.empty_table()
