"""Parquet, and tables in memory: pandas and polars frames, Arrow tables and lists of dicts."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pipeline.core.errors import InputError, gist
from pipeline.pairs.cells import is_missing
from pipeline.pairs.columns import Header
from pipeline.pairs.json_rows import sheet_of_objects
from pipeline.pairs.nesting import check_nesting, too_deep
from pipeline.pairs.sheet import Column, Sheet, check_size, named_columns


def read_parquet(data: bytes, name: str, header: Header) -> Sheet:
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        check_size(file.metadata.num_rows, name)
        table = file.read()
    except (pa.ArrowException, OSError) as error:
        if "too deeply nested" in str(error):
            raise too_deep(f"{name}: a column") from None
        raise InputError(f"{name} is not a whole Parquet file: {gist(error)}.") from None
    return _sheet(table.column_names, table.columns, len(table), name, header)


def read_in_memory(source: Any, name: str, header: Header) -> Sheet:
    if isinstance(source, list | tuple):
        rows = enumerate(map(_plain_row, source), 1)
        return sheet_of_objects(rows, name, "row", header)
    if hasattr(source, "iloc") and source.ndim == 2:
        return _read_pandas(source, name, header)
    try:
        table = pa.table(source)
    except (pa.ArrowException, TypeError, ValueError) as error:
        if "Recursion level" in str(error):
            raise too_deep(f"{name}: a column") from None
        raise InputError(
            f"{name}: this {type(source).__name__} is not a table ({gist(error)}). "
            "Give a data frame, an Arrow table or a list of dicts."
        ) from None
    check_size(len(table), name)
    return _sheet(table.column_names, table.columns, len(table), name, header)


def _read_pandas(frame: Any, name: str, header: Header) -> Sheet:
    """Cell by cell, as Arrow refuses a column of mixed types. A named index is a column."""
    check_size(len(frame), name)
    series = list(frame.items()) + [
        (title, frame.index.get_level_values(level).to_series())
        for level, title in enumerate(frame.index.names)
        if title is not None and title not in frame.columns
    ]
    columns = (
        [None if empty else _plain(cell) for cell, empty in zip(each, each.isna(), strict=True)]
        for _, each in series
    )
    return _sheet([str(title) for title, _ in series], columns, len(frame), name, header)


def _plain_row(row: Any) -> Any:
    if not isinstance(row, Mapping):
        return row
    return {str(key): _plain(cell) for key, cell in row.items()}


def _plain(cell: Any) -> Any:
    """Python's own value for one of NumPy's or torch's, or for a list of them."""
    if isinstance(cell, list | tuple):
        return [item.item() if isinstance(item, np.generic) else item for item in cell]
    value = cell.tolist() if hasattr(cell, "tolist") else cell
    return None if is_missing(value) else value


def _sheet(
    titles: Sequence[str], columns: Iterable[Column], rows: int, name: str, header: Header
) -> Sheet:
    header.check(titles, name)
    sheet = Sheet(name, named_columns(titles, columns), range(1, rows + 1), "row")
    check_nesting(sheet)
    return sheet
