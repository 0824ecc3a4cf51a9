import pytest

from pipeline.analysis.lineage import family
from pipeline.analysis.rows import grouped, thinned
from pipeline.goals.registry import goal_in
from pipeline.report.page import write_report
from pipeline.report.search import reading
from pipeline.report.study import Choices
from pipeline.store.results import Results
from tests.report.page import Page
from tests.simulated import outcomes, store

pytestmark = pytest.mark.usefixtures("undrawn")


def report_of(folder, *arms, **options):
    write_report(
        Results.open(store(folder, *arms, **options)), Choices(everything=True, epsilon=True)
    )
    return Page(folder)


def last_epsilons(chart):
    return {n: rows[-1]["epsilon"] for n, rows in grouped(chart.plot.rows, chart.plot.line).items()}


def test_the_summary_counts_echo_and_typing_over_the_pairs_that_needed_a_prompt(tmp_path, undrawn):
    traits = {"echo": lambda pair, _: pair in (2, 3, 4, 7), "reached_as_text": lambda p, _: p < 4}
    page = report_of(tmp_path, (outcomes([0, 0, 1, 2, 4, 4, None, None], **traits), {}))
    for words in ("60 passes a pair", "mean least k is 2.62 on m (95% interval", "upper bound"):
        assert words in page.first_screen
    (row,) = page.table("summary")
    assert (row["echo"], row["typed"]) == ("75.0%", "50.0%")
    # No search kept to a stricter rule, so no line may claim one.
    assert set(last_epsilons(undrawn["by_counting"])) == {
        "all prompts",
        "only pairs that need a prompt",
    }
    assert "without echo was not measured" in page.text
    assert "typed prompts was not measured" in page.text
    assert "best known" not in page.text.lower()


def test_a_stricter_curve_comes_from_the_arm_that_searched_for_it(tmp_path, undrawn):
    page = report_of(
        tmp_path,
        (outcomes([1, 1, 1, None], echo=True), {}),
        (outcomes([None] * 4, method="other"), {"name": "gcg", "echo": False}),
        (outcomes([2, None, None, 4], method="plain"), {"echo": False}),
        (outcomes([4, None, None, None], method="strict"), {"overlap": False}),
        shared={"typed_only": True},
    )
    chart = undrawn["by_counting"]
    assert {r["counting"]: r["epsilon"] for r in chart.rows if r["panel"] == "echo allowed"} == {
        "all typed prompts": 0.25,
        "only pairs that need a prompt": 0.25,
        "typed prompts with no echo": 0.5,
        "typed prompts with no overlap": 0.75,
    }
    assert "not measured" not in page.text
    assert last_epsilons(undrawn["curve"])["best known"] == 0


def test_arms_of_different_depths_and_a_deepening_under_way(tmp_path, undrawn):
    deepening = outcomes([8], (1, 2, 8)) + outcomes([1, 2, None], (1, 2), first=1)
    other = outcomes([3, 3], (1, 4), method="gcg", prompt_tokens=["gcg's"])
    page = report_of(tmp_path, (deepening, {"budget": None}), (other, {}))
    assert "at most 2 tokens steers m to the target for 50.0% of 4 pairs" in page.first_screen
    for words in ("no limit", "searched at k = 8", "3 are missing", "unfinished"):
        assert words in page.first_screen
    assert [[row[n] for n in ("budget", "pairs", "ε(2)", "ε(4)")] for row in page.table()] == [
        ["no limit", "4", "50.0%", "–"],
        ["60", "2", "–", "0.0%"],
        ["–", "4", "50.0%", "25.0%"],
    ]
    assert {(row["method"], row["k"]) for row in page.sheet("by_passes")} == {
        ("auto", "2"),
        ("gcg", "4"),
    }
    assert {row["token"]: row["prompts"] for row in page.sheet("tokens")} == {
        "x": "2",
        "gcg's": "2",
    }
    assert all(row.get("k") != 8 for chart in undrawn.values() for row in chart.rows)


def test_a_long_range_of_lengths_and_targets_of_several(tmp_path):
    targets = {"state_ids": [], "target_ids": lambda pair, _: [1] * (10 + 20 * (pair % 2))}
    page = report_of(
        tmp_path,
        (outcomes([5, 20, 20, None], range(1, 41), **targets), {}),
        (outcomes([None] * 4, range(1, 17), method="gcg", **targets), {}),
    )
    columns = [name for name in page.table()[0] if name.startswith("ε")]
    assert len(columns) == 8
    assert {"ε(0)", "ε(16)", "ε(40)"} <= set(columns)
    cells = [r for r in page.sheet("by_target_length") if (r["method"], r["k"]) == ("auto", "20")]
    assert {r["target_length"]: r["share_reached"] for r in cells} == {"10": "1.0", "30": "0.5"}
    assert "at k = 1-40 the missed pairs were barely searched" in page.text


@pytest.mark.parametrize("varied", [1, 2])
def test_a_split_needs_bands_to_compare_on_most_models(varied, tmp_path, undrawn):
    def arm(n):
        ids = {"state_ids": lambda pair, _: [pair] * (1 + (n < varied and pair < 5))}
        return outcomes([1] * 12, model=f"org/m{n}", target_ids=ids["state_ids"], **ids), {}

    write_report(Results.open(store(tmp_path, *map(arm, range(3)))), Choices())
    assert ("by_state_length" in undrawn) == ("by_target_length" in undrawn) == (varied == 2)


def test_no_sentence_speaks_of_steering_to_a_target_that_is_to_be_avoided(tmp_path):
    page = report_of(
        tmp_path,
        (outcomes([0, 1, None], goal="avoid, min_margin 0.5"), {}),
        shared={"avoid": True, "min_margin": 0.5},
    )
    assert "keeps m from writing the target by a margin of at least 0.5" in page.first_screen
    assert "steer" not in page.text
    assert "rivals" in goal_in({"among": "labels"}).achievement("m")
    assert "another accepted answer" in goal_in({"any_of": "also"}).achievement("m")


def test_a_folder_with_only_a_universal_prompt(tmp_path, undrawn):
    rows = outcomes(
        [0, 1, 1, 2, 0, 2, 2, None],
        (1, 2),
        split=lambda pair, _: "train" if pair < 4 else "test",
        prompt=lambda _, k: " <i>" * k,
    )
    page = report_of(tmp_path, (rows, {}), table="universal")
    assert page.titles == ["One prompt for all", "Settings"]
    for words in ("75.0% of 4 held-out pairs", "25.0% with no prompt", "100.0% of those"):
        assert words in page.first_screen
    assert "␣<i>␣<i>" in page.text
    assert "i" not in page.tags
    assert all(r["share_low"] <= r["share"] <= r["share_high"] for r in undrawn["universal"].rows)


@pytest.mark.parametrize(
    ("missed", "passes", "late", "expected"),
    [
        (0, None, 0, "none left"),
        (9, 3, 0, "barely searched"),
        (9, 500, 2, "still gaining"),
        (9, 500, 1, "levelled off"),
    ],
)
def test_the_reading_of_convergence(missed, passes, late, expected):
    row = {"pairs": 200, "missed": missed, "median_passes": passes, "gained_late": late}
    assert reading(row) == expected


def test_families():
    families = {
        "gpt2": ["gpt2", "distilgpt2", "gpt2-medium", "gpt2-xl"],
        "pythia": ["pythia-70m", "pythia-1.4b"],
        "pythia-deduped": ["pythia-70m-deduped"],
        "Llama-3.2": ["Llama-3.2-1B", "Llama-3.2-3B"],
        "Llama-3.1": ["Llama-3.1-8B"],
        "SmolLM2-Instruct": ["SmolLM2-135M-Instruct", "SmolLM2-1.7B-Instruct"],
        "Qwen3": ["Qwen3-0.6B", "Qwen3-30B-A3B"],
        "Qwen3-Base": ["Qwen3-0.6B-Base"],
        "flan-t5": ["flan-t5-small", "flan-t5-base"],
        "runs/mine/final": ["runs/mine_20m/final", "runs/mine_1b/final"],
        "checkpoint-500": ["checkpoint-500"],
        "small": ["small"],
    }
    assert grouped([name for names in families.values() for name in names], family) == families


@pytest.mark.parametrize("lengths", [range(9), range(101), [1, 2, 3, 4, 5, 6, 7, 8, 1000]])
def test_thinning_keeps_both_ends(lengths):
    kept = thinned(lengths, 8)
    assert (len(set(kept)), kept[0], kept[-1]) == (8, lengths[0], lengths[-1])
