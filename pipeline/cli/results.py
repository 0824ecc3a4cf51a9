"""`reach query`, `report` and `status`, which read results, and what a run prints as it ends."""

import logging
import shlex
from collections import Counter
from typing import Annotated

import pyarrow as pa
import typer

from pipeline.analysis import charts
from pipeline.analysis import query as analysis
from pipeline.analysis.rows import FIELDS, Row
from pipeline.cli.output import Format, print_rows, print_table
from pipeline.core.errors import InputError
from pipeline.core.files import StoragePath
from pipeline.core.text import printable
from pipeline.report import summary
from pipeline.report.page import write_report
from pipeline.report.study import Choices, headlines, opened
from pipeline.report.tables import with_interval
from pipeline.report.wording import percent
from pipeline.store.activity import Activity, read_activity
from pipeline.store.footer import FAST, FORWARD
from pipeline.store.kinds.calibration import CALIBRATION
from pipeline.store.kinds.kind import FollowUp, TableKind
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.progress import ArmProgress, commands_of, of_kind
from pipeline.store.results import Results
from pipeline.workflows.probes.registry import PROBES
from pipeline.workflows.study.restate import study_file_of

log = logging.getLogger(__name__)

ResultsArgument = Annotated[str, typer.Argument(help="A folder or address of results.")]

_MOST_LENGTHS = 12  # as columns
_LONGEST_FILE = 4000  # characters
_HARDWARE = ("device", "driver", "cuda")  # shown before the rest of a shard's provenance


def query(
    results: ResultsArgument,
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


def _inches(size: float | None) -> float | None:
    if size is not None and not 1.5 <= size <= 30:
        raise typer.BadParameter(f"{size:g} is no size in inches. Give one from 1.5 to 30.")
    return size


def report(
    results: Annotated[
        list[str], typer.Argument(help="A folder or address of results, or several to compare.")
    ],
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
    renames: Annotated[
        list[str] | None,
        typer.Option(
            "--rename", metavar="OLD=NEW", help="Of a model, method or condition. Repeatable."
        ),
    ] = None,
    epsilon: Annotated[
        bool, typer.Option("--epsilon", help="Show ε, the share not reached.")
    ] = False,
    log_axis: Annotated[bool, typer.Option("--log", help="Show ε on a log axis.")] = False,
    everything: Annotated[
        bool, typer.Option("--all", help="Add the figures that are left out by default.")
    ] = False,
    width: Annotated[
        float, typer.Option(metavar="INCHES", help="Of each figure.", callback=_inches)
    ] = charts.Output.width,
    height: Annotated[
        float | None,
        typer.Option(metavar="INCHES", help="Default: to suit each figure.", callback=_inches),
    ] = None,
    formats: Annotated[
        list[charts.Format] | None,
        typer.Option("--format", help="Of the figures. Repeatable. Default: pdf and png."),
    ] = None,
    out: Annotated[
        str | None,
        typer.Option(metavar="FOLDER", help="Where to write. Default: RESULTS, or A-vs-B."),
    ] = None,
) -> None:
    """Write RESULTS/report.html and RESULTS/figures/, finished or not.

    Several folders are compared on the pairs that they share. The main table is saved among the
    figures, as table.tex and table.md.
    """
    output = charts.Output(width, height, tuple(dict.fromkeys(formats or charts.Output.formats)))
    folder = StoragePath.of(out) if out else None
    choices = Choices(models or (), methods or (), renames or (), by, epsilon, log_axis, everything)
    page = write_report([Results.open(each) for each in results], choices, output, folder)
    print(printable(page.name))


def status(
    results: ResultsArgument,
    only_file: Annotated[
        bool, typer.Option("--study-file", help="Print only a study file that goes on with it.")
    ] = False,
) -> None:
    """Check every shard of a study, and show the curve so far and how its run is going."""
    folder = Results.open(results)
    arms_progress = folder.scan()
    if not only_file:
        return conclude(folder, arms_progress, in_full=True)
    if not (text := study_file_of(folder, arms_progress)):
        raise InputError(f"{folder.root.name} holds no study of a stored model.")
    return print(text, end="")


def conclude(results: Results, arms_progress: list[ArmProgress], *, in_full: bool = False) -> None:
    """Prints what each table comes to and what is lacking, and exits with 1 if anything is.

    `in_full` adds what made the shards, and whether a driver is running.
    """
    if arms := of_kind(arms_progress, OUTCOMES):
        _print_curves(arms)
        _print_headlines(results, arms)
    kinds = [each.kind for each in arms_progress if each.whole]
    if in_full and len({each.arm.method_name == "exhaustive" for each in arms}) > 1:
        kinds.append(CALIBRATION)  # An arm with exact answers measures the others' misses too.
    if summaries := dict(filter(None, map(_summary, kinds))):
        results.root.retrying(lambda: _print_summaries(results, summaries))
    if in_full:
        _print_provenance(arms_progress)
        if text := study_file_of(results, arms_progress):
            print("This study file runs or deepens it. --study-file prints it alone.\n")
            print(text if len(text) <= _LONGEST_FILE else "(It is too long to show here.)\n")
    total = sum(progress.arm.shards for progress in arms_progress)
    done = total - sum(len(progress.missing) for progress in arms_progress)
    folder = results.root.path if results.root.is_local else results.root.name
    kind, *others = {progress.kind for progress in arms_progress}
    whose = f" of the {kind.name}" if kind.source and not others else ""
    print(f"{done} of {total} shards{whose} are in {printable(folder)}")
    if results.has("report.html"):
        print(f"The report is {printable(folder.rstrip('/'))}/report.html")
    last, alive = read_activity(results) or (None, False)
    is_complete = all(progress.complete for progress in arms_progress)
    if in_full and is_complete and not alive:  # A driver may have been unable to sign off.
        print("The study is complete. No driver is running.")
    elif in_full:
        print(printable(_driver_in_words(last, alive)))

    results.warn_of_damage(arms_progress)
    missing = Counter(commands_of([each]) for each in arms_progress for _ in each.missing)
    for command, count in () if alive else missing.items():
        log.warning("Missing shards: %d. %s, run again, does them.", count, command.capitalize())
    stale = (each for each in arms_progress if each.changed and not alive)
    for name, command in dict.fromkeys((e.kind.name, _update(folder, e)) for e in stale):
        message = "The %s is behind the study, and gives no number. To bring it up to date: %s"
        log.warning(message, name, command)
    for each in arms_progress:
        if errors := each.tally.errors:
            where, example = f"{each.arm.method} on {each.arm.model}", each.example_error
            log.warning("Inputs with error rows under %s: %d. For one: %s", where, errors, example)
    if not is_complete:
        raise typer.Exit(1)


def _update(folder: str, progress: ArmProgress) -> str:
    kind, arm = progress.kind, progress.arm
    flags = kind.flags(arm) if isinstance(kind, FollowUp) else []
    return f"{kind.command} {shlex.join([folder, *flags])} {arm.goal.flag}".rstrip()


def _driver_in_words(last: Activity | None, alive: bool) -> str:
    if not last:
        return "No driver is running."
    who, its_log = f"process {last.pid} on {last.host}", f"Its log is {last.log}."
    if alive:
        return f"A driver is running, as {who}: {last.progress}. {its_log}"
    return f"No driver is running: {who} fell silent at {last.updated:%F %T %Z}. {its_log}"


def _print_provenance(arms_progress: list[ArmProgress]) -> None:
    """A shard that was deepened counts under each way in which some of it was made."""
    made = [each.provenance for progress in arms_progress for each in progress.stored.values()]
    counts = Counter(_in_words(dict(way)) for ways in made for way in ways or ())
    lines = sorted(counts.items(), key=lambda line: (-line[1], line[0]))
    if silent := sum(not ways for ways in made):
        lines.append(("no device or versions recorded", silent))
    if lines:
        print_rows(["shards", "made with"], ([count, words] for words, count in lines))
        print()
    slow = dict.fromkeys(
        f"{each.arm.model} in {each.arm.precision} took a slow forward: {way[FORWARD]}."
        for each in arms_progress
        for stored in each.stored.values()
        for way in stored.provenance or ()
        if way.get(FORWARD, FAST) != FAST
    )
    if slow:
        print(*map(printable, slow), "", sep="\n")


def _in_words(provenance: dict[str, str]) -> str:
    keys = dict.fromkeys([*_HARDWARE, *sorted(provenance)])
    return ", ".join(f"{key} {provenance[key]}" for key in keys if key in provenance)


def _print_curves(arms: list[ArmProgress]) -> None:
    every = sorted({k for progress in arms for k in (0, *progress.arm.lengths)})
    steps = min(len(every), _MOST_LENGTHS) - 1
    lengths = [every[round(n * (len(every) - 1) / max(steps, 1))] for n in range(steps + 1)]
    goal = arms[0].arm.goal.name
    asked = "" if goal == "say" else f", under the goal {printable(goal)}"
    print(f"Share of pairs reached with a prompt of at most k tokens{asked}:\n")
    names = ["model", "precision", "method", "pairs", *(f"k={k}" for k in lengths)]
    rows = (_curve(progress, lengths) for progress in arms)
    print_rows(names, rows)
    if all(progress.is_exact for progress in arms):
        print("\nEvery pair is reached or proven unreachable, so each share is exact.\n")
    else:
        print("\nA search may miss a prompt, so each share is a lower bound.\n")


def _curve(progress: ArmProgress, lengths: list[int]) -> list[object]:
    arm, tally = progress.arm, progress.tally
    # The easy pairs are the first to get a new length, so it is shown once all have it.
    shares = (
        tally.reached[k] / tally.inputs if tally.pairs[k] == tally.inputs > 0 else None
        for k in lengths
    )
    return [arm.model, arm.precision, arm.method, tally.inputs, *map(percent, shares)]


def _print_headlines(results: Results, arms: list[ArmProgress]) -> None:
    def fetch() -> list[Row]:
        with opened(results.tables(arms, quietly=True), arms) as database:
            return [
                dict(zip(FIELDS, key, strict=False))
                | {name: with_interval(text) for name, text in summary.headline_cells(row).items()}
                | summary.cost_cells(row)
                | summary.prompt_cells(row)
                | summary.chance_cell(row)
                for key, row in headlines(database, arms).items()
            ]

    if rows := results.root.retrying(fetch):
        rows = summary.without_blanks(rows)
        print_rows(list(rows[0]), (list(row.values()) for row in rows))
        glosses = (text for name, text in summary.GLOSSES.items() if name in rows[0])
        print("", *(text.format(missed="the longest k + 1") for text in glosses), "", sep="\n")


def _summary(kind: TableKind) -> tuple[str, str] | None:
    """Its heading and its query."""
    sql = PROBES[kind.name].summary if kind.name in PROBES else kind.summary
    return (kind.heading or kind.name, sql) if sql else None


def _print_summaries(results: Results, summaries: dict[str, str]) -> None:
    with analysis.database(results.tables(quietly=True)) as connection:
        for heading, sql in summaries.items():
            if (table := pa.table(connection.sql(sql))).num_rows:
                print(f"{heading}:\n")
                print_table(table)
                print()
