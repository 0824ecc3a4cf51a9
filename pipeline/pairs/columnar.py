"""Parquet and Arrow files, and the folders of them that Hugging Face's `save_to_disk` writes."""

import json
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.pairs.cells import LONGEST_CELL, too_long
from pipeline.pairs.columns import Header
from pipeline.pairs.sheet import check_size

PARQUET, _ARROW_FILE, _ARROW_STREAM = STARTS = b"PAR1", b"ARROW1", b"\xff" * 4
SUFFIXES = (".parquet", ".arrow", ".feather")
# What `save_to_disk` writes beside the data: in each split's folder, and above them.
LISTING, _INFO, _SPLITS = METADATA = "state.json", "dataset_info.json", "dataset_dict.json"

_BATCH_BYTES = 2**25


def batches_in(file: pa.NativeFile, header: Header) -> Iterator[pa.RecordBatch]:
    """Of Parquet only the header's columns are read, and a text that repeats is held once."""
    start = file.read(len(_ARROW_FILE))
    file.seek(0)
    if start == _ARROW_FILE:
        reader = pa.ipc.open_file(file)
        yield from map(reader.get_batch, range(reader.num_record_batches))
    elif not start.startswith(PARQUET):
        yield from pa.ipc.open_stream(file)
    else:
        whole = pq.ParquetFile(file)
        wanted = header.columns(whole.schema_arrow.names) or whole.schema_arrow.names
        for number in range(whole.num_row_groups):
            group = whole.metadata.row_group(number)
            chunks = map(group.column, range(group.num_columns))
            repeated = [each.path_in_schema for each in chunks if each.has_dictionary_page]
            rows = _BATCH_BYTES * group.num_rows // (group.total_byte_size + 1) + 1
            own = pq.ParquetFile(file, metadata=whole.metadata, read_dictionary=repeated)
            yield from own.iter_batches(rows, [number], wanted, use_threads=False)


def table_in(file: pa.NativeFile, name: str, header: Header) -> pa.Table:
    """The limits are checked a batch at a time, before the whole is held."""
    start = file.read(len(_ARROW_FILE))
    file.seek(0)
    if start.startswith(PARQUET):
        check_size(pq.read_metadata(file).num_rows, name)
    file.seek(0)
    check_cells(batches_in(file, header), name, header)
    file.seek(0)
    if start.startswith(PARQUET):
        return pq.ParquetFile(file).read()
    return (pa.ipc.open_file if start == _ARROW_FILE else pa.ipc.open_stream)(file).read_all()


def check_cells(batches: Iterable[pa.RecordBatch], name: str, header: Header) -> None:
    rows = 0
    for batch in batches:
        for title in header.columns(batch.schema.names):
            lengths = _lengths(batch.column(batch.schema.names.index(title)))
            if (row := pc.index(pc.greater(lengths, LONGEST_CELL), True).as_py()) >= 0:
                problem = too_long(lengths[row].as_py())
                raise InputError(f"{name}, row {rows + row + 1}: {title} {problem}.")
        check_size(rows := rows + len(batch), name)


def _lengths(column: Any) -> Any:
    if pa.types.is_dictionary(column.type):
        return _lengths(column.dictionary).take(column.indices)
    is_text = column.type in (pa.string(), pa.large_string())
    return pc.utf8_length(column) if is_text else pa.nulls(len(column), pa.int32())


def saved_files(folder: StoragePath) -> list[StoragePath]:
    """The data files of a saved data set, of all its splits. Any other folder has none."""
    try:
        if (splits := folder / _SPLITS).info().is_file:
            names = json.loads(splits.read())["splits"]
            return [file for name in names for file in saved_files(folder / name)]
        if not all((folder / name).info().is_file for name in (LISTING, _INFO)):
            return []
        listed = json.loads((folder / LISTING).read())["_data_files"]
        return [folder / each["filename"] for each in listed]
    except (ValueError, KeyError, TypeError):
        raise InputError(f"{folder.name} is a damaged data set. Save it again.") from None
