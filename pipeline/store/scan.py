"""Reads and checks every file of a study's arms."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial

import pyarrow.parquet as pq

from pipeline.store import legacy
from pipeline.store.folder import PAIRS, Folder
from pipeline.store.inputs import PAIR_COLUMNS
from pipeline.store.manifest import Arm
from pipeline.store.progress import COLUMNS, ArmProgress, StoredShard
from pipeline.store.schema import COMPANIONS

_Found = tuple[StoredShard, dict[str, str]]  # with the inputs that other shards must not hold


class Scan:
    def __init__(self, folder: Folder, arms: Sequence[Arm]) -> None:
        self._folder, self._arms = folder, arms
        tables = {arm.table for arm in arms} | set(COMPANIONS)
        self._present = {file for table in tables for file in folder.files(table)}
        self._study = next((arm.shared for arm in arms if "pairs" in arm.shared), None)
        self._pairs = self._open_pairs()

    def run(self) -> list[ArmProgress]:
        with ThreadPoolExecutor(2 if self._folder.root.is_local else 16) as threads:
            return [self._progress(arm, threads) for arm in self._arms]

    def _progress(self, arm: Arm, threads: ThreadPoolExecutor) -> ArmProgress:
        progress = ArmProgress(arm, pairs_damaged="pairs" in arm.shared and self._pairs is None)
        shards = [shard for shard in range(arm.shards) if arm.file(shard) in self._present]
        inputs = {}
        for shard, found in zip(shards, threads.map(partial(self._read, arm), shards), strict=True):
            if found:
                progress.count(shard, found[0])
                inputs[shard] = found[1]
        if unnamed := progress.unnamed:
            progress.forget(legacy.at_odds(arm, inputs) & unnamed)
        progress.damaged = set(shards) - progress.whole

        keys = [(shard, name) for shard in sorted(progress.whole) for name in COMPANIONS]
        files = {key: arm.file(*key) for key in keys if arm.file(*key) in self._present}
        sound = threads.map(self._is_sound_companion, files.values())
        progress.companions = dict(zip(files, sound, strict=True))
        return progress

    def _read(self, arm: Arm, shard: int) -> _Found | None:
        file = self._folder.shard_file(arm.file(shard))
        if file is None or not (file.name or legacy.fits(file, arm, shard, self._sharded_pairs)):
            return None
        stored = StoredShard.of(
            file.read(*COLUMNS), legacy.footer_of(file, arm), recorded=bool(file.name)
        )
        settled = "pairs" in arm.shared and (file.name or self._pairs)
        return stored, {} if settled else legacy.inputs_in(file)

    def _is_sound_companion(self, name: str) -> bool:
        file = self._folder.shard_file(name)
        return file is not None and file.name == name

    def _open_pairs(self) -> pq.ParquetFile | None:
        manifest = self._folder.manifest() if self._study else None
        if not self._study or not manifest:
            return None
        return self._folder.pairs(self._study["pairs"], manifest.checksums_of(PAIRS))

    @cached_property
    def _sharded_pairs(self) -> legacy.ShardedPairs | None:
        if not self._study or not self._pairs:
            return None
        first = next(arm for arm in self._arms if "pairs" in arm.shared).additions[0]
        return legacy.ShardedPairs(self._pairs.read(PAIR_COLUMNS)[: first.rows], first.shard_size)
