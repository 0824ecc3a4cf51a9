"""SQL over a folder of results."""

import duckdb
import pyarrow as pa

from pipeline.errors import InputError
from pipeline.store.results import Results


def connect(results: Results) -> duckdb.DuckDBPyConnection:
    """A database in memory that sees each table of the results by its name.

    Arrow reads the files, so object stores need no DuckDB extension.
    """
    connection = duckdb.connect(config={"autoinstall_known_extensions": False})
    for name, table in results.tables().items():
        connection.register(name, table)
    return connection


def query(results: Results, sql: str) -> pa.Table:
    if not sql.strip("; \t\r\n"):
        raise InputError('The query is empty. Try "SELECT * FROM outcomes LIMIT 5".')
    with connect(results) as connection:
        try:
            answer = connection.sql(sql)
            return pa.table({}) if answer is None else pa.table(answer)
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            tables = ", ".join(name for (name,) in connection.sql("SHOW TABLES").fetchall())
            raise InputError(f"The query failed: {error}\nThe tables are: {tables}.") from None
