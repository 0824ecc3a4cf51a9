"""What a report says of misses, transfer, sampling and training."""

import shutil

import pytest

from pipeline import Study, miss_rate, run_study
from pipeline.analysis.lineage import checkpoint
from pipeline.analysis.rows import grouped, short_names
from pipeline.report.drawing import render
from tests import tiny
from tests.report.page import Page
from tests.simulated import outcomes, store

HERE = ("--workers", 0, "--gpus-per-worker", 0)


@pytest.mark.slow
def test_the_miss_rate_and_the_transfer_stand_beside_the_curve_once_measured(
    reach, settings_of, folder, tmp_path, undrawn
):
    twin, results = shutil.copytree(folder, tmp_path / "twin"), tmp_path / "out"
    methods = ["random", {"name": "random", "label": "quiet", "echo": False}]
    models = [folder, tiny.save(tmp_path / "other", "llama")]
    run_study(Study(**settings_of(models=models, methods=methods, shard_size=12, report=True)))
    assert "run reach calibrate" in Page(results).text
    assert not {"miss_rate", "transfer"} & undrawn.keys()

    assert reach("calibrate", results, *HERE, "--no-report").status == 0
    assert reach("transfer", results, "--model", twin, *HERE).status == 0
    page, exact = Page(results), miss_rate(results).to_pylist()
    assert page.titles[:2] == ["The curve", "Miss rate"]
    assert "reach calibrate" not in page.text
    assert "missing" not in page.first_screen
    worst = max(exact, key=lambda row: (row["rate"] or 0, row["known"]))
    assert worst["missed"]
    assert f"missed {worst['missed']} of {worst['known']} pair" in page.text
    assert f"is about {1 - worst['true_epsilon']:.1%}" in page.text
    assert len(page.table("miss_rate")) == len(page.sheet("miss_rate")) == len(exact) == 4
    cells = {(r["from"], r["to"], r["method"]): r["share"] for r in undrawn["transfer"].plot.rows}
    assert cells["tiny", "twin", "random"] == 1 > cells["other", "twin", "random"]
    for name in ("miss_rate", "transfer"):
        assert render(undrawn[name])["png"].startswith(b"\x89PNG")

    chosen = "--method", "quiet", "--model", "other", "--model", "twin", "--epsilon"
    assert reach("report", results, *chosen).status == 0
    for name in ("miss_rate", "transfer"):
        assert [row["method"] for row in page.sheet(name)] == ["quiet"]
    assert "true ε" in page.table("miss_rate")[0]


def test_the_one_model_that_was_calibrated_keeps_its_line(reach, tmp_path, undrawn):
    arms = [(outcomes([1, None], model=m, method=way), {}) for m in "abc" for way in "xy"]
    swept = outcomes([1, None], model="b", method="exhaustive")
    proofs = [row if row["reached"] else row | {"status": "unreachable"} for row in swept]
    exact = proofs, {"name": "exhaustive"}
    assert reach("report", store(tmp_path, *arms, exact)).status == 0
    plot = undrawn["miss_rate"].plot
    assert set(map(plot.name, plot.rows)) == {"b"}


@pytest.mark.usefixtures("undrawn")
@pytest.mark.parametrize(
    ("goal", "median"), [("say", "0.135"), ("avoid", "0.865"), ("among others", "at least 0.135")]
)
def test_the_median_probability_is_of_the_prompts_found(reach, tmp_path, goal, median):
    rows = outcomes([0, 0, 1, 2, 4, None], goal=goal, loss=lambda pair, _: max(pair - 1, 0))
    store(tmp_path, (rows, {}))
    assert reach("report", tmp_path).status == 0
    assert Page(tmp_path).table("summary")[0]["probability"] == median
    assert f" {median}\n" in reach("status", tmp_path).out


@pytest.mark.slow
def test_numbered_revisions_are_drawn_against_their_steps(reach, tmp_path, undrawn):
    sizes = {"a@step0": 1, "a@step1000": 1, "a@step8": 1, "a@main": 1, "b@step8": 2}
    arms = [
        (outcomes([1] * n + [None] * (5 - n), model=f"org/{name}", parameters=size), {})
        for n, (name, size) in enumerate(sizes.items())
    ]
    assert reach("report", store(tmp_path, *arms), "--log").status == 0
    plot = undrawn["by_step"].plot
    points = {row["step"]: row["epsilon"] for row in grouped(plot.rows, plot.line)["k = 1"]}
    assert (points, set(map(plot.panel, plot.rows))) == ({0: 1, 8: 0.6, 1000: 0.8}, {"a"})
    assert render(undrawn["by_step"])["png"].startswith(b"\x89PNG")
    plot = undrawn["by_size"].plot
    assert set(map(plot.line, plot.rows)) == {"a@step1000", "a@main", "b@step8"}


def test_which_revisions_are_steps():
    steps = {
        "m@step143000": 143000,
        "m@stage1-step50-tokens2B": 50,
        "m@checkpoint-7": 7,
        "m@30": 30,
    }
    steps |= dict.fromkeys(("m@main", "m@v2", "m@1234567", "m@refs/pr/1", "m-step5"))
    names = short_names(f"org/{name}" for name in steps).values()
    assert {name: checkpoint(name)[1] for name in names} == steps
    runs = [checkpoint(f"m@{each}")[0] for each in ("global_step5", "stage2-step5", "sft/ckpt_5")]
    assert runs == ["m", "m@stage2", "m@sft"]
