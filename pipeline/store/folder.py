"""The files in a folder of results, and whether each is sound."""

import hashlib
from collections.abc import Collection

import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import fs

from pipeline.core.errors import InputError, RunError, gist
from pipeline.core.files import StoragePath
from pipeline.store import legacy
from pipeline.store.checksum import checksum_matches
from pipeline.store.footer import ShardFile
from pipeline.store.inputs import PAIR_COLUMNS, describe_pairs
from pipeline.store.manifest import Manifest

MANIFEST, PAIRS, REPORT = "study.json", "pairs.parquet", "report.html"


class Folder:
    """Files are named by their paths from `root`."""

    def __init__(self, root: StoragePath) -> None:
        self.root = root

    def manifest(self) -> Manifest | None:
        path = self.root / MANIFEST
        try:
            return legacy.upgraded(Manifest.parse(path.read(), path.name))
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InputError(f"{path.name} cannot be read: {gist(error)}.") from None

    def files(self, table: str) -> set[str]:
        return {f"{table}/{info.base_name}" for info in self._list(self.root / table)}

    def subfolders(self) -> set[str]:
        return {info.base_name for info in self._list(self.root) if not info.is_file}

    def has(self, file: str) -> bool:
        return any(info.base_name == file and info.is_file for info in self._list(self.root))

    def read(self, file: str) -> bytes | None:
        """A Parquet file, or None if it is damaged or gone."""
        data = self.read_unchecked(file)
        return data if data and checksum_matches(data) else None

    def read_unchecked(self, file: str) -> bytes | None:
        path = self.root / file
        try:
            return path.read()
        except FileNotFoundError:
            return None
        except OSError as error:  # This says nothing about the file, which must not be redone.
            raise RunError(f"{path.name} cannot be read: {gist(error)}.") from None

    def shard_file(self, file: str) -> ShardFile | None:
        """None if it is damaged, or says that it is another file."""
        data = self.read(file)
        opened = ShardFile(data) if data else None
        return opened if opened and opened.name in (file, None) else None

    def columns(self, table: str) -> list[str] | None:
        """Those that the table began with. It keeps them, as plain readers need all files alike."""
        files = (name for name in sorted(self.files(table)) if name.endswith(".parquet"))
        return next((file.columns for file in map(self.shard_file, files) if file), None)

    def pairs(self, description: str, checksums: Collection[str] = ()) -> pq.ParquetFile | None:
        """pairs.parquet, if it has one of the checksums or, with none, begins with those pairs."""
        data = self.read(PAIRS)
        if data is None:
            return None
        file = pq.ParquetFile(pa.BufferReader(data))
        if checksums:
            return file if hashlib.sha256(data).hexdigest() in checksums else None
        if not set(PAIR_COLUMNS) <= set(file.schema_arrow.names):
            return None
        first = file.read(PAIR_COLUMNS).slice(0, int(description.split()[0]))
        return file if description.startswith(describe_pairs(first)) else None

    def _list(self, path: StoragePath) -> list[fs.FileInfo]:
        try:
            return path.children()
        except OSError as error:
            raise RunError(f"{self.root.name} cannot be listed: {gist(error)}.") from None
