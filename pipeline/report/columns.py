"""The section on a column of the user's pairs."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from pipeline.analysis.charts import MOST_LINES, Chart, Lines, Section
from pipeline.analysis.rows import Row, arm_namer, arm_of, grouped
from pipeline.analysis.views import curve_of
from pipeline.core.errors import InputError, suggest
from pipeline.report.curves import epsilon_columns
from pipeline.report.study import StudyCurves
from pipeline.report.wording import EPSILON, k_axis
from pipeline.store.inputs import PAIR_COLUMNS

TABLE = "pair_groups"  # under which the database must know what `pair_groups` gives
_MOST_VALUES = 100  # each of which costs an interval for each arm and k
_MOST_NUMBERS = 8  # More are cut at their quartiles.
_EMPTY = "(empty)"


def pair_groups(tables: Mapping[str, ds.Dataset], name: str) -> pa.Table:
    """Each pair's `band` in that column, as text, and the `place` of that among the bands."""
    if "pairs" not in tables or "outcomes" not in tables:
        raise InputError(
            "--by splits a study's outcomes by its pairs, and these results lack them."
        )
    known = [column for column in tables["pairs"].schema.names if column != "pair_id"]
    if name not in known:
        own = [column for column in known if column not in PAIR_COLUMNS] or ["state", "target"]
        raise InputError(f"--by: the pairs have no column {name!r}. {suggest(name, own)}")
    pairs = tables["pairs"].to_table({"pair_id": ds.field("pair_id"), "value": ds.field(name)})
    cells = pairs["value"].combine_chunks()
    if pa.types.is_nested(cells.type):
        raise InputError(f"--by: {name!r} holds lists or objects. Name a column of plain values.")
    places, labels = _groups(cells.dictionary_decode() if hasattr(cells, "dictionary") else cells)
    if len(labels) > _MOST_VALUES:
        raise InputError(
            f"--by: {name!r} has {len(labels):,} different values, and a report can show "
            f"{_MOST_VALUES}. Name a column of numbers, or of fewer values."
        )
    places = places.fill_null(len(labels))
    values = pa.array([*labels, _EMPTY]).take(places)
    return pa.table({"pair_id": pairs["pair_id"], "place": places, "band": values})


def section(study: StudyCurves, name: str) -> Section:
    chosen = f"""SELECT arm, place, band, k, state, failed, reached
        FROM internal.facts JOIN {TABLE} ON pair = hash(pair_id)"""
    kind = study.main[0]["prompt_kind"]
    rows = [row for row in study.ask(curve_of(chosen, "place, band")) if row["prompt_kind"] == kind]
    plot = Lines(rows, k_axis(rows), EPSILON, lambda r: r["band"], arm_namer(rows), share=True)
    caption = f"By the pairs' column {name}, with 95% intervals that resample states."
    if len(grouped(rows, plot.line)) > MOST_LINES:
        caption += f" The first {MOST_LINES} values are drawn, and the CSV has all."
    stem = f"split_by_{re.sub(r'[^A-Za-z0-9]+', '_', name)[:60]}"
    bound = "" if study.is_exact else "an upper bound on "
    table_caption = f"ε(k), {bound}the share of pairs not reached, by {name}."
    charts = [Chart(stem, caption, rows, plot)]
    return Section(f"By {name}", "", charts, _table(rows), table_caption, table_name=stem)


def _table(rows: list[Row]) -> list[Row]:
    curves = list(grouped(rows, lambda row: (arm_of(row), row["place"])).values())
    name = arm_namer(rows)
    return [
        {"arm": name(first), "value": first["band"], "pairs": first["pairs"]} | epsilons
        for (first, *_), epsilons in zip(curves, epsilon_columns(curves), strict=True)
    ]


def _groups(cells: pa.Array) -> tuple[pa.Array, list[str]]:
    """Each cell's place among the groups, or null, and the groups' names."""
    is_text = cells.type in (pa.string(), pa.large_string())
    if is_text:
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    elif pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_finite(cells), cells, None)
    values = cells.unique().drop_null().sort()
    with suppress(pa.ArrowException):  # unless they are numbers, which a CSV gives as text
        values = values.take(pc.sort_indices(values.cast(pa.float64())))
        are_names = is_text and len(values) <= _MOST_VALUES and _are_names(values.to_pylist())
        if len(values) > _MOST_NUMBERS and not are_names:
            return _quartiles(cells.cast(pa.float64()).to_numpy(zero_copy_only=False))
    labels = [f"{v:.15g}" if isinstance(v, float) else str(v) for v in values.to_pylist()]
    return pc.index_in(cells, values), labels


def _are_names(numbers: list[str]) -> bool:
    """Spelt as no program prints a measurement: 007, or 3.10 beside 3.9."""
    decimals = {len(number.partition(".")[2]) for number in numbers}
    odd = r"0\d.*" if len(decimals) == 1 else r"0\d.*|\d+\.\d+0"
    return any(re.fullmatch(odd, number) for number in numbers)


def _quartiles(numbers: np.ndarray) -> tuple[pa.Array, list[str]]:
    finite = np.isfinite(numbers)
    edges = np.unique(np.quantile(numbers[finite], [0.25, 0.5, 0.75], method="lower"))
    lows = [f"over {edge:.6g}" for edge in edges]
    highs = [f"up to {edge:.6g}" for edge in edges]
    between = (f"{low}, {high}" for low, high in zip(lows, highs[1:], strict=False))
    return pa.array(edges.searchsorted(numbers), mask=~finite), [highs[0], *between, lows[-1]]
