"""What each table of a study comes to, on standard output."""

import pyarrow as pa

from pipeline.analysis.query import database
from pipeline.analysis.views import UNIVERSAL_SUMMARY
from pipeline.cli.output import print_rows, print_table
from pipeline.core.text import Numeral, printable
from pipeline.goals.registry import goal_in
from pipeline.report.wording import budget_cell
from pipeline.store.progress import ArmProgress
from pipeline.store.results import Results
from pipeline.workflows.probes.registry import PROBES

_MOST_LENGTHS = 12  # as columns


def print_curves(arms: list[ArmProgress]) -> None:
    every = sorted({k for progress in arms for k in (0, *progress.arm.lengths)})
    steps = min(len(every), _MOST_LENGTHS) - 1
    lengths = [every[round(n * (len(every) - 1) / max(steps, 1))] for n in range(steps + 1)]
    goal = goal_in(arms[0].arm.shared).name
    asked = "" if goal == "say" else f", under the goal {printable(goal)}"
    print(f"Share of pairs reached with a prompt of at most k tokens{asked}:\n")
    names = ["model", "precision", "method", "pairs", *(f"k={k}" for k in lengths)]
    rows = (_curve(progress, lengths) for progress in arms)
    print_rows([*names, "passes/pair", "budget", "echo", "typed"], rows)
    if all(progress.is_exact for progress in arms):
        print("\nEvery pair is reached or proven unreachable, so each share is exact.")
    else:
        bounds = "each share is a lower bound, and ε = 1 - share an upper bound"
        print(f"\nA search may miss a prompt, so {bounds}.")
    print("Of the prompts found, `echo` repeat the target, and `typed` also work as text.\n")


def _curve(progress: ArmProgress, lengths: list[int]) -> list[object]:
    arm, tally = progress.arm, progress.tally
    figures = [_share(tally.reached[k], tally.pairs[k], 1) for k in lengths]
    figures.append(f"{tally.passes / tally.inputs:,.0f}" if tally.inputs else "-")
    figures.append("none" if arm.budget is None else budget_cell(arm.budget, progress.most_given))
    figures += [_share(tally.successes[n], tally.successes["all"], 0) for n in ("echo", "typed")]
    return [arm.model, arm.precision, arm.method, tally.inputs, *map(Numeral, figures)]


def _share(part: int, whole: int, digits: int) -> str:
    return f"{part / whole:.{digits}%}" if whole else "-"


def print_summaries(results: Results, names: list[str]) -> None:
    """Passes over tables that have no summary."""
    tables = results.tables(quietly=True)
    summaries = {name: probe.summary for name, probe in PROBES.items()}
    summaries["universal"] = UNIVERSAL_SUMMARY
    for name in dict.fromkeys(name for name in names if name in summaries):
        print(f"{name}:\n")
        with database({name: tables[name]}) as connection:
            print_table(pa.table(connection.sql(summaries[name])))
        print()
