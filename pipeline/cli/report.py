"""`reach report`"""

from typing import Annotated

import typer

from pipeline.analysis.charts import Format, Output
from pipeline.core.files import StoragePath
from pipeline.core.text import printable
from pipeline.report.options import ReportOptions
from pipeline.report.page import write_report
from pipeline.store.results import Results


def _inches(size: float | None) -> float | None:
    if size is not None and not 1.5 <= size <= 30:
        raise typer.BadParameter(f"{size:g} is no size in inches. Give one from 1.5 to 30.")
    return size


def report(
    results: Annotated[str, typer.Argument(help="A folder or address of results.")],
    models: Annotated[
        list[str] | None, typer.Option("--model", help="Show only this model. Repeatable.")
    ] = None,
    methods: Annotated[
        list[str] | None, typer.Option("--method", help="Show only this method. Repeatable.")
    ] = None,
    by: Annotated[
        str | None,
        typer.Option(metavar="COLUMN", help="Split the curves by a column of the pairs."),
    ] = None,
    width: Annotated[
        float, typer.Option(metavar="INCHES", help="Of each figure.", callback=_inches)
    ] = Output.width,
    height: Annotated[
        float | None,
        typer.Option(metavar="INCHES", help="Default: to suit each figure.", callback=_inches),
    ] = None,
    formats: Annotated[
        list[Format] | None,
        typer.Option("--format", help="Of the figures. Repeatable. Default: pdf and png."),
    ] = None,
    out: Annotated[
        str | None, typer.Option(metavar="FOLDER", help="Where to write. Default: RESULTS.")
    ] = None,
) -> None:
    """Write RESULTS/report.html and RESULTS/figures/, finished or not.

    The main table is saved among the figures, as table.tex and table.md.
    """
    output = Output(width, height, tuple(dict.fromkeys(formats or Output.formats)))
    folder = StoragePath.of(out) if out else None
    options = ReportOptions(tuple(models or ()), tuple(methods or ()), by, output, folder)
    print(printable(write_report(Results.open(results), options).name))
