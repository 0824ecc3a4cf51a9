import math
from itertools import product
from statistics import median

import numpy as np
import pyarrow as pa
import pytest

from pipeline.analysis import query
from pipeline.analysis.rows import Database
from pipeline.report import drawing, page, search
from pipeline.report.drawing import render
from pipeline.store.results import Results
from tests.simulated import outcomes, store

SCHEMA = pa.schema(
    dict.fromkeys(("model", "precision", "method", "pair_id"), pa.string())
    | {"k": pa.int32()}
    | dict.fromkeys(("passes", "loss", "margin"), pa.float64())
)
ARMS = [("m", "fp32", "gcg"), ("m", "fp32", "auto")]


def table_of(rows):
    return pa.Table.from_pylist([dict(zip(SCHEMA.names, row, strict=True)) for row in rows], SCHEMA)


def charts_of(rows):
    with query.database({"traces": table_of(rows)}) as connection:
        sections = search.progress(Database(connection, ARMS))
        return {chart.name: chart.rows for section in sections for chart in section.charts}


def test_the_medians_equal_those_of_each_pairs_last_value():
    rng, histories = np.random.default_rng(0), {}
    for arm, (k, pairs) in product(ARMS, {1: 6, 4: 9}.items()):
        for pair in range(pairs):
            passes = rng.integers(1, 60, rng.integers(1, 6)).cumsum().tolist()
            loss, margin = np.sort(rng.normal(0, 3, (2, len(passes))).round(2)).tolist()
            histories[*arm, str(pair), k] = list(zip(passes, loss[::-1], margin, strict=True))
    charts = charts_of([(*key, *point) for key, points in histories.items() for point in points])

    for arm, k, (column, at, worst) in product(
        ARMS, (1, 4), (("loss", 1, math.inf), ("margin", 2, -math.inf))
    ):
        own = {key: points for key, points in histories.items() if key[:3] == arm}
        last = math.ceil(4 * math.log2(max(points[-1][0] for points in own.values())))
        expected = {}
        for passes in (2 ** (step / 4) for step in range(last + 1)):
            value = median(
                [worst, *(point[at] for point in points if point[0] <= passes)][-1]
                for key, points in own.items()
                if key[-1] == k
            )
            if math.isfinite(value):
                expected[round(passes, 6)] = value
        rows = [r for r in charts[f"trace_{column}"] if (r["method"], r["k"]) == (arm[2], k)]
        assert len(expected) > 4
        assert {round(row["passes"], 6): row[column] for row in rows} == pytest.approx(expected)


def test_values_that_are_no_numbers_rank_last():
    values = [(1.0, None), (2.0, math.nan), (math.inf, -math.inf)]
    rows = [(*ARMS[0], str(pair), 2, 0.5, *each) for pair, each in enumerate(values)]
    ((name, (row,)),) = charts_of(rows).items()
    assert (name, row["passes"], row["pairs"], row["loss"]) == ("trace_loss", 1, 3, 2)
    assert charts_of([]) == {}


@pytest.mark.slow
def test_the_report_draws_the_traces(tmp_path, monkeypatch):
    results = store(tmp_path, (outcomes([1]), {}))
    rows = [("org/m", "fp32", "auto", "0", 1, 2.0**n, 3.0 - n, n - 1.0) for n in range(3)]
    tables = Results.tables
    monkeypatch.setattr(
        Results, "tables", lambda *a, **o: tables(*a, **o) | {"traces": table_of(rows)}
    )
    monkeypatch.setattr(
        drawing, "render", lambda chart: render(chart) if "trace" in chart.name else {"png": b""}
    )
    page.write_report(Results.open(results))
    assert "<h2>Search progress</h2>" in (results / "report.html").read_text()
    for name in ("loss", "margin"):
        assert (results / f"figures/trace_{name}.png").read_bytes().startswith(b"\x89PNG")
        assert (results / f"figures/trace_{name}.csv").read_text().strip().endswith(",4.0,1,1.0")
