"""`reach status`"""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from pipeline.cli.output import print_rows
from pipeline.cli.summaries import print_curves, print_summaries
from pipeline.core.errors import RunError
from pipeline.core.text import printable
from pipeline.store.activity import Activity, read_activity
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results

log = logging.getLogger(__name__)

_HARDWARE = ("device", "driver", "cuda")  # shown before the rest of a shard's provenance


def status(results: Annotated[str, typer.Argument(help="A folder or address of results.")]) -> None:
    """Check every shard of a study, and show the curve so far and how its run is going."""
    opened = Results.open(results)
    conclude(opened, opened.scan())


@contextmanager
def resumable() -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        raise RunError("Stopped. Finished shards are safe, and the same command resumes.") from None


def conclude(results: Results, arms_progress: list[ArmProgress]) -> None:
    """Prints what each table comes to and what is lacking, and exits with 1 if anything is."""
    if arms := [progress for progress in arms_progress if progress.arm.table == "outcomes"]:
        print_curves(arms)
    if tables := [s.arm.table for s in arms_progress if s.arm.table != "outcomes" and s.whole]:
        results.root.retrying(lambda: print_summaries(results, tables))
    _print_provenance(arms_progress)
    total = sum(progress.arm.shards for progress in arms_progress)
    done = total - sum(len(progress.missing) for progress in arms_progress)
    folder = results.root.path if results.root.is_local else results.root.name
    print(f"{done} of {total} shards are in {printable(folder)}")
    if results.has("report.html"):
        print(f"The report is {printable(folder.rstrip('/'))}/report.html")
    last, alive = read_activity(results) or (None, False)
    is_complete = all(progress.complete for progress in arms_progress)
    is_over = is_complete and not alive  # A driver that could not say so may have left its word.
    print(
        printable(
            "The study is complete. " * is_over + _driver_in_words(None if is_over else last, alive)
        )
    )

    results.warn_of_damage(arms_progress)
    if done < total and not alive:
        log.warning("Missing shards: %d. The study's command, run again, does them.", total - done)
    for progress in arms_progress:
        if progress.tally.errors:
            log.warning(
                "Inputs with error rows under %s on %s: %d. For one: %s",
                progress.arm.method,
                progress.arm.model,
                progress.tally.errors,
                progress.example_error,
            )
    if not is_complete:
        raise typer.Exit(1)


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


def _in_words(provenance: dict[str, str]) -> str:
    keys = dict.fromkeys([*_HARDWARE, *sorted(provenance)])
    return ", ".join(f"{key} {provenance[key]}" for key in keys if key in provenance)
