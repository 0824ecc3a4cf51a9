"""Writes report.html, and figures/ beside it."""

import base64
import io
import logging
from collections.abc import Collection, Iterator
from dataclasses import replace

import jinja2

from pipeline.analysis import query
from pipeline.analysis.charts import Chart, Section
from pipeline.analysis.rows import Database
from pipeline.core.errors import gist
from pipeline.core.files import StoragePath
from pipeline.core.text import printable, write_csv
from pipeline.report import (
    columns,
    convergence,
    curves,
    probes,
    prompts,
    settings,
    sizes,
    splits,
    summary,
    traces,
)
from pipeline.report.options import ReportOptions
from pipeline.report.study import StudyCurves
from pipeline.report.tables import as_latex, as_markdown, cell
from pipeline.report.universal import UniversalCurves
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.store.folder import REPORT
from pipeline.store.results import Results

log = logging.getLogger(__name__)

_MEMORY = "700MB"  # for the database, which spills the rest to disk
_MOST_ROWS = 200  # of a table on the page
_EVERYTHING = ReportOptions()


def report_after_run(results: Results, job: Job) -> None:
    try:
        if job.report:
            results.root.retrying(lambda: write_report(results))
    except Exception as error:  # Whatever it is, it must not make a finished run look failed.
        log.warning("The results are safe, but their report was not written: %s.", gist(error))


def write_report(results: Results, options: ReportOptions = _EVERYTHING) -> StoragePath:
    manifest = results.manifest()
    arms = options.chosen(manifest.arms if manifest else ())
    arms_progress = results.scan(arms)
    tables = results.tables(arms_progress, quietly=True)
    if options.by is not None:
        tables[columns.TABLE] = columns.pair_groups(tables, options.by)
    with query.database(tables, held=True, memory_limit=_MEMORY, threads="2") as connection:
        database = Database(connection, [(arm.model, arm.precision, arm.method) for arm in arms])
        study = StudyCurves(database, arms_progress)
        universal = UniversalCurves(database, arms_progress, is_stored="universal" in tables)
        sections = [
            *(_study_sections(study, options.by) if study.rows else ()),
            *universal.sections(),
            *_other_sections(database, tables),
        ]
        opening = _opening(study, universal, is_empty=not sections)
    folder = options.out or results.root
    page = _template().render(
        opening,
        name=results.root.path.rsplit("/")[-1],
        notes=list(dict.fromkeys(summary.notes(study, arms_progress))),
        sections=[*sections, *settings.sections(arms, manifest)],
        images=_save(sections, options, folder / "figures"),
        suffixes=[*map(str, options.output.formats), "csv"],
    )
    write(folder / REPORT, page.encode())
    return folder / REPORT


def _opening(
    study: StudyCurves, universal: UniversalCurves, *, is_empty: bool
) -> dict[str, object]:
    headline, lead = "No results have been stored yet." * is_empty, ""
    if study.rows:
        headline, lead = summary.headline(study), summary.qualifications(study)
    elif universal.rows:
        headline, lead = universal.headline(), universal.qualifications()
    return {"headline": headline, "lead": lead, "overview": summary.overview(study)}


def _study_sections(study: StudyCurves, by: str | None) -> Iterator[Section]:
    yield curves.main(study)
    if by is not None:
        yield columns.section(study, by)
    yield from convergence.sections(study)
    yield from splits.splits(study)
    yield from splits.target_length(study)
    yield from sizes.sections(study)
    yield from curves.soft_against_hard(study)
    yield from curves.differences(study)
    yield from prompts.sections(study)


def _other_sections(database: Database, tables: Collection[str]) -> Iterator[Section]:
    if "traces" in tables:
        yield from traces.sections(database)
    yield from probes.sections(database, tables)


def _save(sections: list[Section], options: ReportOptions, folder: StoragePath) -> dict[str, str]:
    """Writes the figures and the tables, and gives each figure's image by its name."""
    for section in sections:
        if name := section.table_name:
            for suffix, form in (("tex", as_latex), ("md", as_markdown)):
                text = form(section.table, section.table_caption)
                write(folder / f"{name}.{suffix}", text.encode())
    charts = (replace(c, output=options.output) for section in sections for c in section.charts)
    return {chart.name: _save_chart(chart, folder) for chart in charts}


def _save_chart(chart: Chart, folder: StoragePath) -> str:
    """Writes the chart's files, and gives its image as an address that needs none of them."""
    from pipeline.report.drawing import render  # No other command should wait for matplotlib.

    sheet = io.StringIO(newline="")
    write_csv(sheet, list(chart.rows[0]), (list(row.values()) for row in chart.rows))
    files = render(chart) | {"csv": sheet.getvalue().encode()}
    for suffix, data in files.items():
        if suffix in (*chart.output.formats, "csv"):
            write(folder / f"{chart.name}.{suffix}", data)
    return f"data:image/png;base64,{base64.b64encode(files['png']).decode()}"


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html", globals={"cell": cell, "most_rows": _MOST_ROWS})
