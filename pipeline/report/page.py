"""Writes report.html, and figures/ beside it."""

import base64
import io
import logging
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import jinja2

from pipeline.analysis import query
from pipeline.analysis.charts import Chart, Output, Section
from pipeline.analysis.rows import Database, arm_of, short_names
from pipeline.core.errors import InputError, gist, suggest
from pipeline.core.files import StoragePath
from pipeline.core.text import printable, write_csv
from pipeline.report import curves, search, splits, summary
from pipeline.report.study import StudyCurves
from pipeline.report.tables import as_latex, as_markdown, cell
from pipeline.settings.study import Job
from pipeline.store.atomic import write
from pipeline.store.folder import REPORT
from pipeline.store.manifest import Arm
from pipeline.store.results import Results
from pipeline.workflows.probes.registry import PROBES

log = logging.getLogger(__name__)

_MEMORY = "700MB"  # for the database, which spills the rest to disk
_MOST_ROWS = 200  # of a table on the page
_USUAL_OUTPUT = Output()

# In the page's order. Each is given a study's curves, and yields a section if it has one to show.
STUDY_SECTIONS = (
    curves.main,
    splits.by_column,
    search.convergence,
    splits.splits,
    splits.target_length,
    curves.model_size,
    curves.soft_against_hard,
    curves.differences,
    search.cost,
    search.commonest_tokens,
    search.examples,
)


def report_after_run(results: Results, job: Job) -> None:
    try:
        if job.report:
            results.root.retrying(lambda: write_report(results))
    except Exception as error:  # Whatever it is, it must not make a finished run look failed.
        log.warning("The results are safe, but their report was not written: %s.", gist(error))


def write_report(
    results: Results,
    models: Sequence[str] = (),
    methods: Sequence[str] = (),
    by: str | None = None,
    output: Output = _USUAL_OUTPUT,
    folder: StoragePath | None = None,
) -> StoragePath:
    """By default it shows all models and methods, and is written beside the results."""
    manifest, folder = results.manifest(), folder or results.root
    arms = _chosen(manifest.arms if manifest else (), models, methods)
    arms_progress = results.scan(arms)
    tables = results.tables(arms_progress, quietly=True)
    if by is not None:
        tables[splits.PAIR_GROUPS] = splits.pair_groups(tables, by)
    with query.database(tables, held=True, memory_limit=_MEMORY, threads="2") as connection:
        database = Database(connection, [arm_of(vars(arm)) for arm in arms])
        study = StudyCurves(database, arms_progress, by)
        sections = [each for make in STUDY_SECTIONS if study.rows for each in make(study)]
        headline, lead = summary.opening(study) if study.rows else ("", "")
        if "universal" in tables and (rows := database.rows("FROM curve_universal")):
            sections.append(curves.universal(database, rows))
            if not headline:
                headline, lead = summary.universal_opening(rows, arms_progress)
        sections += _other_sections(database, tables)
        overview = curves.overview(study)
    page = _template().render(
        name=results.root.path.rsplit("/")[-1],
        headline=headline if sections else "No results have been stored yet.",
        lead=lead,
        overview=overview,
        notes=list(dict.fromkeys(summary.notes(study, arms_progress))),
        sections=[*sections, *summary.settings(arms, manifest)],
        images=_save(sections, output, folder / "figures"),
        suffixes=[*map(str, output.formats), "csv"],
    )
    write(folder / REPORT, page.encode())
    return folder / REPORT


def _chosen(arms: Collection[Arm], models: Sequence[str], methods: Sequence[str]) -> list[Arm]:
    """In the order in which they were named."""
    short = short_names(arm.model for arm in arms)
    aliases = {name: model for model, name in short.items()} | {m: m for m in short}
    is_chosen = bool(models or methods)
    models = _named("model", models, aliases)
    methods = _named("method", methods, {arm.method: arm.method for arm in arms})
    kept = [arm for arm in arms if arm.model in models and arm.method in methods]
    if arms and not kept:
        had = ", ".join(dict.fromkeys(arm.method for arm in arms if arm.model in models))
        raise InputError(f"None of those methods was run on those models. They have: {had}.")
    if is_chosen:
        kept.sort(key=lambda arm: (models.index(arm.model), methods.index(arm.method)))
    return kept


def _named(flag: str, given: Sequence[str], known: dict[str, str]) -> list[str]:
    for name in given:
        if name not in known:
            raise InputError(f"--{flag}: these results have no {name!r}. {suggest(name, known)}")
    return [known[name] for name in given or known]


def _other_sections(database: Database, tables: Collection[str]) -> Iterator[Section]:
    if "traces" in tables:
        yield from search.progress(database)
    for table, probe in PROBES.items():
        if table in tables and database.rows(f"SELECT 1 FROM {table} WHERE error IS NULL LIMIT 1"):
            rows = database.rows(probe.summary)
            yield Section(probe.title, charts=list(probe.charts(database, rows)), table=rows)


def _save(sections: list[Section], output: Output, folder: StoragePath) -> dict[str, str]:
    """Writes the figures and the tables, and gives each figure's image by its name."""
    for section in sections:
        if name := section.table_name:
            for suffix, form in (("tex", as_latex), ("md", as_markdown)):
                text = form(section.table, section.table_caption)
                write(folder / f"{name}.{suffix}", text.encode())
    charts = (replace(c, output=output) for section in sections for c in section.charts)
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
