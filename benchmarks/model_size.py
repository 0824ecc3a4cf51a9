"""The study of model size, from its committed lengths: docs/model-size.md has what it found."""

import csv
from collections.abc import Iterator
from itertools import product
from operator import itemgetter
from pathlib import Path
from statistics import fmean
from typing import Any

import pyarrow as pa
import typer

from pipeline import least_k_differences, miss_rate, trend
from pipeline.analysis.query import query
from pipeline.analysis.rows import grouped
from pipeline.store.results import Results

app = typer.Typer(add_completion=False)
Row = dict[str, Any]

FOLDER = Path(__file__).parents[1] / "docs" / "model-size"
LONGEST = 8
EXACT = "calibration"  # the method that tried every prompt of one token, and has no budget
_KEY = ("budget", "method", "state_id", "target_kind")
_LENGTHS = f"""
    SELECT model, parameters, method, state_id::int AS state_id, target_kind,
        coalesce(min(prompt_length) FILTER (reached), {LONGEST + 1}) AS length
    FROM {{}} JOIN pairs USING (pair_id) GROUP BY ALL ORDER BY parameters"""


@app.command()
def export(results: list[str], folder: Path = FOLDER) -> None:
    """Writes each pair's least k, with a column for each model, and none of the pairs' text.

    Give a copy of the results from each budget. The first to have an arm at a budget is used.
    """
    lines: dict[tuple[Any, ...], dict[str, int]] = {}
    sizes = {}
    for study in map(Results.open, results):
        if not all(each.complete for each in study.scan()):
            raise typer.BadParameter(f"{study.root.name} is unfinished. Run its command again.")
        budgets = {(e.arm.model, e.arm.method): e.arm.budget for e in study.scan()}
        for table in sorted({"outcomes", EXACT} & set(study.tables()), reverse=True):
            for row in query(study, _LENGTHS.format(table)).to_pylist():
                model, sizes[row["model"]] = row["model"], row["parameters"]
                row["budget"] = budgets[model, row["method"]] or 0
                lines.setdefault(tuple(map(row.get, _KEY)), {}).setdefault(model, row["length"])
    rows = [[*key, *map(lines[key].get, sizes)] for key in sorted(lines)]
    _write(folder / "least_k.csv", [[*_KEY, *sizes], *rows])
    _write(folder / "models.csv", [["model", "parameters"], *map(list, sizes.items())])


def _write(path: Path, rows: list[list[Any]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


@app.command()
def recompute(budget: int = 800, without: str = "", folder: Path = FOLDER) -> None:
    """The page's intervals at one budget. Paired ones under one heading hold together."""
    every = [row for row in _rows(folder) if row["model"] != without]
    rows = [row for row in every if row["budget"] == budget]
    _print_means("Mean least k", rows)
    for method, kind in product(("echo", "no-echo"), ("other", "next", "")):
        own = [row for row in rows if row["method"] == method and kind in row["kind"]]
        _print_slopes(f"{method}, {kind or 'all'} targets: the slope for each tenfold size", own)
    for method in dict.fromkeys(row["method"] for row in rows):
        own = [row for row in rows if row["method"] == method]
        _print_differences(f"{method}, all targets: differences in mean least k", own)
    _print_differences("With echo against without", rows, same="model")

    earlier = [row for row in every if row["budget"] == budget // 4]
    gains = _gains(earlier, rows)
    heading = f"The fall in least k since a budget of {budget // 4}"
    _print_slopes(f"{heading}, all targets: its slope for each tenfold size", gains)
    _print_means(heading, gains)
    _print_miss_rates(rows, [row for row in every if row["method"] == EXACT])


def _gains(earlier: list[Row], later: list[Row]) -> list[Row]:
    def key(row: Row) -> tuple[str, ...]:
        return row["model"], row["method"], row["pair_id"]

    before = {key(row): row["prompt_length"] for row in earlier}
    return [
        row | {"reached": True, "prompt_length": before[key(row)] - row["prompt_length"]}
        for row in later
        if key(row) in before
    ]


def _print_means(heading: str, rows: list[Row]) -> None:
    if rows:
        print(heading)
    for (model, method), own in grouped(rows, itemgetter("model", "method")).items():
        print(f"  {model}, {method}: {fmean(row['prompt_length'] for row in own):.2f}")


def _print_slopes(heading: str, rows: list[Row]) -> None:
    if rows:
        print(heading)
        for line in trend(pa.Table.from_pylist(rows)).to_pylist():
            name = "{family}, {method}, {models} models".format_map(line)
            print(f"  {name}, {_in_words(line, 'slope')}")


def _print_differences(heading: str, rows: list[Row], same: str = "method") -> None:
    lines = least_k_differences(pa.Table.from_pylist(rows)).to_pylist() if rows else []
    if lines := [row for row in lines if row[same] == row[f"other_{same}"]]:
        print(heading)
    for row in lines:
        if row["difference"] < 0:
            sides = "{model}, {method} against {other_model}, {other_method}".format_map(row)
            print(f"  {sides}, {_in_words(row, 'difference')}")


def _print_miss_rates(rows: list[Row], exact: list[Row]) -> None:
    def at_one_token(row: Row) -> Row:
        reached = row["prompt_length"] <= 1
        missed = "unreachable" if row["method"] == EXACT else "not_found"
        return row | {"k": 1, "reached": reached, "status": "reached" if reached else missed}

    swept = {row["model"] for row in exact}
    if searched := [row for row in rows if row["method"] == "echo" and row["model"] in swept]:
        print("Of the pairs that need one token and no more, those that were missed")
        table = pa.Table.from_pylist([at_one_token(row) for row in searched + exact])
        for row in miss_rate(table).to_pylist():
            if row["method"] != EXACT and row["known"]:
                counts = "{model}, {states} states: {missed} of {known}"
                rate = "{rate:.1%} ({rate_low:.1%} to {rate_high:.1%})"
                print(f"  {counts}, {rate}".format_map(row))


def _in_words(row: Row, name: str) -> str:
    figure = f"{row[name]:+.2f} ({row[f'{name}_low']:+.2f} to {row[f'{name}_high']:+.2f})"
    needed = f"; {row['states_needed']:,} would settle it" if row["states_needed"] else ""
    return f"{row['states']} states: {figure}{needed}"


def _rows(folder: Path) -> Iterator[Row]:
    """As much of a table of outcomes as the paired tests read."""
    with (folder / "models.csv").open() as models, (folder / "least_k.csv").open() as lengths:
        sizes = {row["model"]: int(row["parameters"]) for row in csv.DictReader(models)}
        for line in csv.DictReader(lengths):
            for model in filter(line.get, sizes):
                yield {
                    "budget": int(line["budget"]),
                    "kind": line["target_kind"],
                    "model": model,
                    "parameters": sizes[model],
                    "method": line["method"],
                    "state": line["state_id"],
                    "pair_id": f"{line['state_id']} {line['target_kind']}",
                    "k": LONGEST,
                    "reached": int(line[model]) <= LONGEST,
                    "prompt_length": int(line[model]),
                }


if __name__ == "__main__":
    app()
