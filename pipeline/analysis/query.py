"""SQL over a folder of results."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from tempfile import TemporaryDirectory
from typing import Any

import duckdb
import pyarrow as pa

from pipeline.analysis.views import add_views
from pipeline.core.errors import InputError
from pipeline.store.results import Results


@contextmanager
def database(
    tables: Mapping[str, Any], *, held: bool = False, **settings: str
) -> Iterator[duckdb.DuckDBPyConnection]:
    """A database in memory that sees each Arrow table by its name, and the views of those.

    Arrow reads the files, so object stores need no DuckDB extension.
    """
    with TemporaryDirectory() as spill:
        config: Any = {"autoinstall_known_extensions": False, "temp_directory": spill} | settings
        with duckdb.connect(config=config) as connection:
            connection.execute("SET enable_progress_bar = false")
            for name, table in tables.items():
                connection.register(name, table)
            add_views(connection, tables, held=held)
            yield connection


def query(results: Results, sql: str) -> pa.Table:
    if not sql.strip("; \t\r\n"):
        raise InputError('The query is empty. Try "SELECT * FROM outcomes LIMIT 5".')
    with database(results.tables()) as connection:
        try:
            answer = connection.sql(sql)
            return pa.table({}) if answer is None else pa.table(answer)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            tables = ", ".join(name for (name,) in connection.sql("SHOW TABLES").fetchall())
            raise InputError(f"The query failed: {error}\nThe tables are: {tables}.") from None
