"""The study of model size, from its committed lengths: docs/model-size.md has what it found."""

import csv
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import Any

import pyarrow as pa
import typer

from pipeline import least_k_differences, trend
from pipeline.analysis.query import query
from pipeline.store.results import Results

app = typer.Typer(add_completion=False)

FOLDER = Path(__file__).parents[1] / "docs" / "model-size"
LONGEST = 8
_KEY = ("budget", "method", "state_id", "target_kind")
_LENGTHS = f"""
    SELECT model, parameters, method, state_id, target_kind,
        coalesce(min(prompt_length) FILTER (reached), {LONGEST + 1}) AS length
    FROM outcomes JOIN pairs USING (pair_id) GROUP BY ALL ORDER BY parameters"""


@app.command()
def export(results: list[str], folder: Path = FOLDER) -> None:
    """Writes each pair's least k, with a column for each model, and none of the pairs' text.

    Give a copy of the results from each budget. The first to have an arm at a budget is used.
    """
    lines: dict[tuple[Any, ...], dict[str, int]] = {}
    sizes = {}
    for location in results:
        study = Results.open(location)
        budgets = {(e.arm.model, e.arm.method): e.arm.budget for e in study.scan()}
        for row in query(study, _LENGTHS).to_pylist():
            model, sizes[row["model"]] = row["model"], row["parameters"]
            key = budgets[model, row["method"]], row["method"], int(row["state_id"])
            lines.setdefault((*key, row["target_kind"]), {}).setdefault(model, row["length"])
    rows = [[*key, *map(lines[key].get, sizes)] for key in sorted(lines)]
    _write(folder / "least_k.csv", [[*_KEY, *sizes], *rows])
    _write(folder / "models.csv", [["model", "parameters"], *map(list, sizes.items())])


def _write(path: Path, rows: list[list[Any]]) -> None:
    with path.open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(rows)


@app.command()
def recompute(budget: int = 200, without: str = "") -> None:
    """The page's paired intervals at one budget. Those under one heading hold together."""
    rows = [row for row in _rows() if row["budget"] == budget and row["model"] != without]
    for method, kind in product(("echo", "no-echo"), ("other", "next", "")):
        if own := [row for row in rows if row["method"] == method and kind in row["kind"]]:
            print(f"{method}, {kind or 'all'} targets: the slope for each tenfold size")
            for line in trend(pa.Table.from_pylist(own)).to_pylist():
                print(f"  {line['family']}, {line['models']} models, {_in_words(line, 'slope')}")
    print("All targets: differences in mean least k")
    for row in least_k_differences(pa.Table.from_pylist(rows)).to_pylist():
        if row["difference"] < 0:
            sides = "{model}, {method} against {other_model}, {other_method}".format_map(row)
            print(f"  {sides}, {_in_words(row, 'difference')}")


def _in_words(row: dict[str, Any], name: str) -> str:
    figure = f"{row[name]:+.2f} ({row[f'{name}_low']:+.2f} to {row[f'{name}_high']:+.2f})"
    needed = f"; {row['states_needed']:,} would settle it" if row["states_needed"] else ""
    return f"{row['states']} states: {figure}{needed}"


def _rows() -> Iterator[dict[str, Any]]:
    """As much of a table of outcomes as the paired tests read."""
    with (FOLDER / "models.csv").open() as models, (FOLDER / "least_k.csv").open() as lengths:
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
