"""Writes report.html, and figures/ beside it."""

import base64
import hashlib
import io
import logging
import os
import posixpath
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from importlib.resources import files

import jinja2

from pipeline.analysis.charts import Chart, Output, Section
from pipeline.analysis.conditions import Conditions
from pipeline.analysis.rows import Database, Row
from pipeline.core.errors import InputError, gist, suggest
from pipeline.core.files import StoragePath
from pipeline.core.text import printable, write_csv
from pipeline.report import (
    browser,
    by_column,
    curves,
    findings,
    follow_ups,
    search,
    splits,
    summary,
)
from pipeline.report.names import aliases, names_of
from pipeline.report.study import Choices, StudyCurves, opened
from pipeline.report.tables import as_latex, as_markdown, cell
from pipeline.settings.study import Job
from pipeline.store.arm import Arm
from pipeline.store.atomic import write
from pipeline.store.folder import REPORT
from pipeline.store.kinds.kind import FollowUp
from pipeline.store.kinds.outcomes import OUTCOMES, TRACES
from pipeline.store.kinds.registry import kind_of
from pipeline.store.kinds.universal import UNIVERSAL
from pipeline.store.results import Results
from pipeline.workflows.probes.registry import PROBES

log = logging.getLogger(__name__)

_MOST_ROWS = 200  # of a table on the page
_LONGEST_ENDING = 60  # characters that other folders add to the name of a comparison
_USUAL_CHOICES, _USUAL_OUTPUT = Choices(), Output()

# In the page's order, but that folded ones come last. Each is given a study's curves, and yields a
# section if it has one to show.
STUDY_SECTIONS = (
    curves.main,
    follow_ups.miss_rate,
    summary.overview,
    findings.trends,
    findings.differences,
    by_column.sections,
    curves.model_size,
    curves.training,
    follow_ups.transfer,
    curves.soft_against_hard,
    curves.table,
    curves.differences,
    splits.splits,
    splits.target_length,
    search.cost,
)
_ON_REQUEST = (search.convergence, search.commonest_tokens)


def report_after_run(results: Results, job: Job) -> None:
    try:
        if job.report:
            results.root.retrying(lambda: write_report(results))
    except Exception as error:  # Whatever it is, it must not make a finished run look failed.
        log.warning("The results are safe, but their report was not written: %s.", gist(error))


def write_report(
    results: Results | Sequence[Results],
    choices: Choices = _USUAL_CHOICES,
    output: Output = _USUAL_OUTPUT,
    folder: StoragePath | None = None,
) -> StoragePath:
    """By default it is written among the results, or for several folders beside the first."""
    conditions = Conditions([results] if isinstance(results, Results) else results)
    home, *others = (each.root for each in conditions.folders)
    home = _beside(home, others) if others else home
    folder, every_arm = folder or home, conditions.arms
    arms = _chosen(every_arm, choices.models, choices.methods)
    reading = conditions.read(arms, quietly=True)
    arms_progress, tables = reading.progress, reading.tables
    if choices.by is not None:
        tables[by_column.PAIR_GROUPS] = by_column.pair_groups(tables, choices.by)
    with opened(tables, arms_progress) as database:
        database.names = names_of(every_arm, _soft_methods(database, tables), choices.renames)
        study = StudyCurves(database, arms_progress, choices)
        makers = (*STUDY_SECTIONS, *_ON_REQUEST * choices.everything) if study.rows else ()
        sections = [each for make in makers for each in make(study)]
        headline, lead = summary.opening(study) if study.rows else ("", [])
        if UNIVERSAL.name in tables and (rows := study.ask_all("FROM curve_universal")):
            sections.append(curves.universal(study, rows))
            if not headline:
                headline, lead = summary.universal_opening(rows, arms_progress)
        sections += _other_sections(database, tables)
        pairs = browser.sample(study, reading.pairs) if study.rows else None
    script = files(__package__).joinpath("browser.js").read_text("utf-8")
    page = _template().render(
        name=home.path.rsplit("/")[-1],
        headline=headline if sections else "No results have been stored yet.",
        lead=list(filter(None, [*lead, reading.note])),
        notes=list(dict.fromkeys(summary.notes(study, arms_progress))),
        sections=[*sections, *summary.settings(study, arms, conditions.manifests)],
        pairs=pairs,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        images=_save(sections, output, folder / "figures"),
        suffixes=[*map(str, output.formats), "csv"],
    )
    if study.rows:
        write(folder / "figures" / "summary.csv", _sheet(list(study.summary.values())))
    write(folder / REPORT, page.encode())
    return folder / REPORT


def _beside(first: StoragePath, others: list[StoragePath]) -> StoragePath:
    """As results/a-vs-b, so that no folder's own report is replaced."""
    paths = [posixpath.normpath(root.path) for root in (first, *others)]
    rest = "".join(f"-vs-{posixpath.basename(path)}" for path in paths[1:])[:_LONGEST_ENDING]
    name = os.path.relpath(paths[0]) if first.is_local else first.name.rstrip("/")
    return replace(first, path=paths[0] + rest, name=name + rest)


def _soft_methods(database: Database, tables: Collection[str]) -> set[str]:
    sources = {OUTCOMES.name: "internal.arms", UNIVERSAL.name: UNIVERSAL.name}
    sql = "SELECT DISTINCT method FROM {} WHERE prompt_kind = 'embeddings'".format
    return {r["method"] for n in sources if n in tables for r in database.rows(sql(sources[n]))}


def _chosen(arms: Sequence[Arm], models: Sequence[str], methods: Sequence[str]) -> list[Arm]:
    """In the order in which they were named, and then their calibrations and transfers."""
    follow = [(arm, kind) for arm in arms if isinstance(kind := kind_of(arm), FollowUp)]
    is_chosen, models = bool(models or methods), _named("model", models, aliases(arms, "model"))
    arms = [arm for arm in arms if not kind_of(arm).source]
    methods = _named("method", methods, aliases(arms, "method"))
    kept = [arm for arm in arms if arm.model in models and arm.method in methods]
    if arms and not kept:
        had = ", ".join(dict.fromkeys(arm.method for arm in arms if arm.model in models))
        raise InputError(
            f"None of those methods was run on those models. They have: {had or 'none'}."
        )
    if is_chosen:
        kept.sort(key=lambda arm: (models.index(arm.model), methods.index(arm.method)))
    ties = {(kind, kind.tie(arm)) for kind in {kind for _, kind in follow} for arm in kept}
    return kept + [arm for arm, kind in follow if (kind, kind.tie(arm)) in ties]


def _named(flag: str, given: Sequence[str], known: dict[str, str]) -> list[str]:
    for name in given:
        if name not in known:
            raise InputError(f"--{flag}: these results have no {name!r}. {suggest(name, known)}")
    return [known[name] for name in given or known]


def _other_sections(database: Database, tables: Collection[str]) -> Iterator[Section]:
    if TRACES.name in tables:
        yield from search.progress(database)
    for table, probe in PROBES.items():
        if table in tables and database.rows(f"SELECT 1 FROM {table} WHERE error IS NULL LIMIT 1"):
            rows = database.rows(probe.summary)
            yield Section(probe.title, charts=list(probe.charts(database, rows)), table=rows)


def _save(sections: list[Section], output: Output, folder: StoragePath) -> dict[str, str]:
    """Writes the figures and the tables, and gives each figure's image by its name."""
    for section in sections:
        if name := section.table_name:
            table, caption = section.table, section.table_caption
            write(folder / f"{name}.tex", as_latex(table, caption, name).encode())
            write(folder / f"{name}.md", as_markdown(table, caption).encode())
    charts = (replace(c, output=output) for section in sections for c in section.charts)
    return {chart.name: _save_chart(chart, folder) for chart in charts}


def _save_chart(chart: Chart, folder: StoragePath) -> str:
    """Writes the chart's files, and gives its image as an address that needs none of them."""
    from pipeline.report.drawing import render  # No other command should wait for matplotlib.

    forms = render(chart) | {"csv": _sheet(chart.rows)}
    for suffix, data in forms.items():
        if suffix in (*chart.output.formats, "csv"):
            write(folder / f"{chart.name}.{suffix}", data)
    return f"data:image/png;base64,{base64.b64encode(forms['png']).decode()}"


def _sheet(rows: list[Row]) -> bytes:
    sheet = io.StringIO(newline="")
    write_csv(sheet, list(rows[0]), (list(row.values()) for row in rows))
    return sheet.getvalue().encode()


def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipeline.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template("page.html", globals={"cell": cell, "most_rows": _MOST_ROWS})
