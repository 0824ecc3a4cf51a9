"""The first screen answers the study's question, and claims what the paired test shows."""

import numpy as np
import pytest

from benchmarks.intervals import lengths_needed
from pipeline import Study, run_study, trend
from pipeline.report.page import write_report
from pipeline.report.study import Choices
from pipeline.store.results import Results
from tests.report.page import Page
from tests.simulated import outcomes, store

pytestmark = pytest.mark.usefixtures("undrawn")

SOME = [0, 1, 2, 2] * 25


def report_of(folder, *arms, by=None, **pair_columns):
    write_report(Results.open(store(folder, *arms, **pair_columns)), Choices(by=by))
    return Page(folder)


def arm(model, more=0, needed=SOME, settings=None, **columns):
    return outcomes([n + more for n in needed], model=model, **columns), settings or {}


def test_two_models_that_do_not_differ_are_said_not_to(tmp_path):
    page = report_of(tmp_path, arm("a"), arm("b", needed=[*SOME[1:], 1]))
    assert page.headline == "This study cannot tell its 2 models apart."
    (row,) = page.table("least_k_differences")
    assert f"About {row['states needed']} states would show an effect of 0.10" in page.first_screen
    assert "or 5 if none was" in page.first_screen


def test_of_several_models_it_names_the_largest_difference_that_is_shown(tmp_path):
    page = report_of(tmp_path, arm("a", 1), arm("b"), arm("c", 2), arm("d", 2))
    assert page.headline.startswith("Prompts are 2.00 tokens shorter on b than on c, on average")
    assert "5 of the 6 comparisons of models" in page.first_screen
    assert "It survives the search" in page.first_screen


def test_a_difference_that_came_late_in_the_search_is_not_said_to_survive_it(tmp_path):
    late = {"passes_to_reach": lambda pair, k: 16.0 if k < 4 else 15.0}  # The budget is 60.
    page = report_of(tmp_path, arm("a", needed=[1] * 60, **late), arm("b", needed=[4] * 60))
    assert page.headline.startswith("Prompts are 3.00 tokens shorter on a than on b")
    assert "It may be the search&#39;s doing" in page.first_screen
    assert page.table("least_k_differences")[0]["cut off"].startswith("0.00 ")


def test_a_ban_on_echo_and_unequal_budgets_are_said(tmp_path):
    ban = {"echo": False}
    page = report_of(tmp_path, arm("a", settings=ban), arm("b", 1, settings=ban | {"budget": 9}))
    assert page.headline.startswith("With no echo, prompts are 1.00 tokens shorter on a")
    assert "larger budget than others" in page.first_screen


def test_two_methods_on_one_model_are_compared_and_echo_is_explained(tmp_path):
    page = report_of(tmp_path, arm("m"), arm("m", 1, settings={"echo": False}, method="plain"))
    assert page.headline.startswith("On m, prompts are 1.00 tokens shorter with echo allowed than")
    assert "A prompt echoes if" in page.first_screen


def test_a_study_of_sizes_is_answered_by_the_trend_in_each_family(tmp_path):
    arms = [
        arm(f"{name}-{10**power}m", (2 - power) * (name == "x"), parameters=10**power)
        for name in "xy"
        for power in range(3)
    ]
    page = report_of(tmp_path, *arms)
    assert page.headline == (
        "Larger models need shorter prompts in the x family, and show no clear difference in the "
        "y family."
    )
    row = trend(tmp_path).to_pylist()[0]
    ends = f"{row['slope_low']:.2f} to {row['slope_high']:.2f}"
    assert f"by -1.00 tokens for each tenfold size (95% interval {ends})" in page.first_screen


@pytest.mark.parametrize("lengths", [(1, 2, 4), (1, 2)])
def test_folders_are_compared_on_one_model_whatever_their_lengths(reach, tmp_path, lengths):
    before = store(tmp_path / "a", arm("m", 1), arm("n", needed=[0] * 100))
    arms = (arm(name, lengths=lengths, needed=SOME if name == "m" else [0] * 100) for name in "nm")
    after = store(tmp_path / "b", *arms, shared={"position": "after"})
    assert reach("report", before, after, "--out", tmp_path).status == 0
    assert Page(tmp_path).headline.startswith(
        "On m, prompts are 1.00 tokens shorter with position: after"
    )
    assert "than with position: before" in Page(tmp_path).headline


def test_a_numeric_column_gets_its_slope_and_nested_states_count_once(tmp_path):
    x = [1, 10, 30, 100] * 25
    passages = [str(pair // 4) for pair in range(100)]
    page = report_of(tmp_path, arm("m"), by="x", x=list(map(str, x)), passage_id=passages)
    slope = np.polyfit(x, SOME, 1)[0]
    assert float(page.table("slope_by_x")[0]["slope"].split()[0]) == pytest.approx(slope, abs=1e-3)
    assert {row["states"] for row in page.sheet("curve")} == {"25"}
    assert (
        "Slope by kind"
        not in report_of(tmp_path / "b", arm("m"), by="kind", kind=["a"] * 100).titles
    )


def test_ranks_that_fall_in_two_bands_are_drawn_and_a_split_that_is_not_says_why(tmp_path, undrawn):
    ranks = [0, 16768, 33535, 50303] * 25
    odd = {"base_rank": lambda pair, _: ranks[pair], "state_ids": lambda p, _: [p] * (1 + (p < 2))}
    page = report_of(tmp_path, arm("m", **odd), by="rank", rank=ranks)
    assert {row["base_rank"] for row in undrawn["by_base_rank"].plot.rows} == {0, 10_000}
    assert len({row["band"] for row in undrawn["split_by_rank"].plot.rows}) == 4
    assert "lack two bands of 5 pairs: state length." in page.text


def test_a_calibration_with_nothing_to_miss_gets_a_sentence_and_no_figure(tmp_path, undrawn):
    swept = outcomes([0, None], (1,), method="exhaustive")
    proofs = [row if row["reached"] else row | {"status": "unreachable"} for row in swept]
    page = report_of(tmp_path, (outcomes([0, None], (1,)), {}), (proofs, {"name": "exhaustive"}))
    assert "no pair that needs a prompt has one" in page.text
    assert "miss_rate" not in undrawn


@pytest.mark.slow
def test_the_report_repeats_the_warnings_about_the_question(settings_of, pairs_file, reach, caplog):
    pairs_file.write_text("state,target\nso, a\nwe, b\n")
    out = run_study(Study(**settings_of(chat=True, ban=["ab"], lengths=[1], budget=10))).out
    warnings = [record.getMessage() for record in caplog.records]
    assert len(warnings) == 2 and "a reply in a chat opens with none" in warnings[0]
    assert reach("report", out).status == 0
    assert all(each in Page(pairs_file.parent / "out").text for each in warnings)


@pytest.mark.slow
def test_seven_models_that_are_alike_are_seldom_said_to_differ(tmp_path):
    rng = np.random.default_rng(0)
    for study in range(6):
        needed = (lengths_needed(rng, 40, 1, 0.05).ravel().tolist() for _ in range(7))
        arms = (arm(name, needed=own) for name, own in zip("abcdefg", needed, strict=True))
        assert "cannot tell its 7 models" in report_of(tmp_path / str(study), *arms).headline
