"""The sections of `--by`, which split the curves by a user's own column of the pairs."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import itemgetter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset as ds

from pipeline.analysis import comparisons
from pipeline.analysis.charts import MOST_LINES, Chart, Section
from pipeline.analysis.rows import Row, arm_namer, arm_of, grouped
from pipeline.core.errors import InputError, suggest
from pipeline.report.study import StudyCurves
from pipeline.report.wording import (
    Estimate,
)
from pipeline.store.inputs import PAIR_COLUMNS
from pipeline.store.kinds.outcomes import OUTCOMES
from pipeline.store.kinds.sql import curve_of

PAIR_GROUPS = "pair_groups"  # the database's name for what `pair_groups` gives

_MOST_VALUES = 100  # of a user's column. Each costs an interval for each arm and k.
_MOST_NUMBERS = 8  # More are cut at their quartiles.
_EMPTY = "(empty)"
_TEXT = pa.string(), pa.large_string()


def pair_groups(tables: Mapping[str, ds.Dataset], name: str) -> pa.Table:
    """Each pair's `band` in that column, as text, the `place` of that among the bands, and its
    number `x`, if the column holds numbers.
    """
    if "pairs" not in tables or OUTCOMES.name not in tables:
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
    cells = cells.dictionary_decode() if hasattr(cells, "dictionary") else cells
    if cells.type in _TEXT:
        cells = pc.if_else(pc.equal(cells, ""), None, cells)
    elif pa.types.is_floating(cells.type):
        cells = pc.if_else(pc.is_finite(cells), cells, None)
    numbers = _as_numbers(cells)
    places, labels = _groups(cells, numbers)
    if len(labels) > _MOST_VALUES:
        raise InputError(
            f"--by: {name!r} has {len(labels):,} different values, and a report can show "
            f"{_MOST_VALUES}. Name a column of numbers, or of fewer values."
        )
    places = places.fill_null(len(labels))
    values = pa.array([*labels, _EMPTY]).take(places)
    return pa.table({"pair_id": pairs["pair_id"], "place": places, "band": values, "x": numbers})


def sections(study: StudyCurves) -> Iterator[Section]:
    if (name := study.choices.by) is None:
        return
    chosen = f"""SELECT arm, place, band, k, state, failed, reached
        FROM internal.facts JOIN {PAIR_GROUPS} ON pair = hash(pair_id)"""
    kind = study.main[0]["prompt_kind"]
    rows = [row for row in study.ask(curve_of(chosen, "place, band")) if row["prompt_kind"] == kind]
    plot = study.lines(rows, itemgetter("band"), arm_namer(rows))
    caption = f"By the pairs' column {name}, with 95% intervals over states."
    if len(grouped(rows, plot.line)) > MOST_LINES:
        caption += f" The first {MOST_LINES} values are drawn, and the CSV has all."
    stem = f"by_{re.sub(r'[^A-Za-z0-9]+', '_', name)[:60]}"
    bound = "" if study.is_exact else f" Each is {study.bound}."
    table_caption = f"The {study.y[1].removeprefix('ε, ')} by {name}, with 95% intervals.{bound}"
    charts = [Chart(f"split_{stem}", caption, rows, plot)]
    curves = list(grouped(rows, lambda row: (arm_of(row), row["place"])).values())
    table = [
        {"arm": plot.panel(first), "value": first["band"], "pairs": first["pairs"]} | columns
        for (first, *_), columns in zip(curves, study.columns(curves), strict=True)
    ]
    yield Section(f"By {name}", "", charts, table, table_caption, f"split_{stem}")
    if slopes := study.ask_all(comparisons.slopes_by(PAIR_GROUPS)):
        arm = arm_namer(study.rows)
        table = [
            {
                "arm": arm(row),
                "pairs": row["pairs"],
                "slope": Estimate.of(row, "slope", _digits(row)),
            }
            for row in slopes
        ]
        caption = (
            f"The change in mean least k as {name} rises by 1, by least squares. The 95% intervals "
            "hold together."
        )
        yield Section(f"Slope by {name}", "", [], table, caption, f"slope_{stem}")


def _digits(row: Row) -> int:
    """Enough to show a slope's interval, whatever the unit of its column."""
    return max(2 - math.ceil(math.log10(row["slope_high"] - row["slope_low"])), 2)


def _as_numbers(cells: pa.Array) -> pa.Array:
    """All null, unless the cells are measurements. A CSV gives those as text."""
    texts = cells.unique().drop_null().to_pylist() if cells.type in _TEXT else []
    if not pa.types.is_boolean(cells.type) and not (
        len(texts) <= _MOST_VALUES and _are_names(texts)
    ):
        with suppress(pa.ArrowException):
            return cells.cast(pa.float64())
    return pa.nulls(len(cells), pa.float64())


def _groups(cells: pa.Array, numbers: pa.Array) -> tuple[pa.Array, list[str]]:
    """Each cell's place among the groups, or null, and the groups' names."""
    values = cells.unique().drop_null().sort()
    if len(values) > _MOST_NUMBERS and numbers.null_count < len(numbers):
        return _quartiles(numbers.to_numpy(zero_copy_only=False))
    with suppress(pa.ArrowException):  # unless they are spelt as numbers
        values = values.take(pc.sort_indices(values.cast(pa.float64())))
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
