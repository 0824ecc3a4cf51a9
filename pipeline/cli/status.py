"""`reach status`"""

import logging
from typing import TYPE_CHECKING, Annotated

import typer

from pipeline.cli.output import Figure, print_rows, printable

if TYPE_CHECKING:
    from pipeline.store.results import Results, Standing

log = logging.getLogger(__name__)


def status(results: Annotated[str, typer.Argument(help="A folder or address of results.")]) -> None:
    """Check every shard of a study, and show the curve so far."""
    from pipeline.store.results import Results

    opened = Results.open(results)
    conclude(opened, opened.survey())


def conclude(results: "Results", standings: list["Standing"]) -> None:
    """Prints the curves and what is lacking, and exits with 1 if anything is."""
    lengths = [0, *standings[0].arm.shared["lengths"]]
    names = ["model", "precision", "method", "pairs", *(f"k={k}" for k in lengths), "passes/pair"]
    print("Share of pairs reached with a prompt of at most k tokens:\n")
    print_rows(names, (_curve(standing, lengths) for standing in standings))
    done, total = sum(len(s.whole) for s in standings), sum(s.arm.shards for s in standings)
    place = results.place.path if results.place.is_local else results.place.name
    print(f"\n{done} of {total} shards are in {printable(place)}")

    if damaged := sum(len(standing.damaged) for standing in standings):
        log.warning("Damaged shard files: %d.", damaged)
    if done < total:
        log.warning("Missing shards: %d. The study's command, run again, does them.", total - done)
    for standing in standings:
        if standing.tally.errors:
            log.warning(
                "Pairs with error rows under %s on %s: %d. For one: %s",
                standing.arm.method,
                standing.arm.model,
                standing.tally.errors,
                standing.tally.example_error,
            )
    if not all(standing.complete for standing in standings):
        raise typer.Exit(1)


def _curve(standing: "Standing", lengths: list[int]) -> list[object]:
    arm, tally = standing.arm, standing.tally
    figures = ["-"] * (len(lengths) + 1)
    if tally.pairs:
        shares = (f"{tally.reached[k] / tally.pairs:.1%}" for k in lengths)
        figures = [*shares, f"{tally.passes / tally.pairs:,.0f}"]
    return [arm.model, arm.precision, arm.method, tally.pairs, *map(Figure, figures)]
