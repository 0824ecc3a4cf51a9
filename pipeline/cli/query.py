"""`reach query`"""

from typing import Annotated

import typer

from pipeline.analysis import query as analysis
from pipeline.cli.output import Format, print_table
from pipeline.store.results import Results


def query(
    results: Annotated[str, typer.Argument(help="A folder or address of results.")],
    sql: Annotated[
        str,
        typer.Argument(help="DuckDB SQL over outcomes, pairs, curve and more: try SHOW TABLES."),
    ],
    form: Annotated[
        Format, typer.Option("--format", help="Other commands read csv and json back.")
    ] = Format.table,
) -> None:
    """Ask a question of a study's results in SQL."""
    answer = analysis.query(Results.open(results), sql)
    if answer.num_columns:
        print_table(answer, form)
