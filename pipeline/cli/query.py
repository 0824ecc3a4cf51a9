"""`reach query`"""

from typing import Annotated

import typer

from pipeline.cli.output import Format, print_rows


def query(
    results: Annotated[str, typer.Argument(help="A folder or address of results.")],
    sql: Annotated[str, typer.Argument(help="DuckDB SQL over the tables outcomes and pairs.")],
    form: Annotated[
        Format, typer.Option("--format", help="Only json gives every text exactly.")
    ] = Format.table,
) -> None:
    """Ask a question of a study's results in SQL."""
    from pipeline.analysis import query as analysis
    from pipeline.store.results import Results

    answer = analysis.query(Results.open(results), sql)
    rows = (
        row
        for batch in answer.to_batches(10_000)
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)
    )
    if answer.num_columns:
        print_rows(answer.column_names, rows, form)
