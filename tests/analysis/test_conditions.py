"""Several folders, compared on the pairs that they share."""

import shutil
from pathlib import Path

import pytest

import pipeline
from pipeline import InputError, curve, curve_best_known, differences, least_k, miss_rate
from tests.simulated import outcomes, store, table_of

FIXTURES = Path(__file__).parents[1] / "fixtures"
AFTER = {"position": "after"}


def rows(least, states="abcdef", **columns):
    texts = {"state": lambda pair, _: states[pair], "target": "x"}
    return outcomes(least, **texts | columns)


@pytest.fixture
def folders(tmp_path):
    def make(*studies):
        """Each is one arm's rows, its settings and the study's."""
        return [
            store(tmp_path / name, (own, settings), shared=shared)
            for name, (own, settings, shared) in zip("abc", studies, strict=False)
        ]

    return make


def at(table, k, *columns):
    return {tuple(row[n] for n in columns) for row in table.to_pylist() if row["k"] == k}


def test_a_pair_is_its_text_and_not_its_id_or_its_tokens(folders):
    other_tokens = {"state_ids": lambda pair, _: [pair, 9], "target_ids": [7, 8]}
    both = folders(
        (rows([1, 1, None, None, 1], "abcde"), {}, {}),
        (rows([None, 1, 1, 1, 1], "azdcb", **other_tokens), {}, AFTER),
    )
    assert at(curve(both), 1, "condition", "pairs", "reached") == {
        ("position: before", 4, 2),
        ("position: after", 4, 3),
    }
    assert at(differences(both), 1, "condition", "other_condition", "gained", "lost") == {
        ("position: after", "position: before", 2, 1),
        ("position: before", "position: after", 1, 2),
    }
    after = [r for r in least_k(both).to_pylist() if r["condition"] == "position: after"]
    assert {r["pair_id"]: r["least_k"] for r in after} == {"0": None, "1": 1, "2": 1, "3": 1}
    assert at(curve_best_known(both), 1, "reached") == {(2,), (3,)}


def test_equal_pairs_meet_one_each(folders):
    both = folders((rows([1, 1, None], "aab"), {}, {}), (rows([1, 2, 2], "aaa"), {}, AFTER))
    assert at(differences(both), 1, "pairs", "gained", "lost") == {(2, 1, 0), (2, 0, 1)}


def test_a_column_that_all_folders_name_is_part_of_a_pair(tmp_path):
    shared = {"template": "{topic}{prompt}{state}"}
    both = [
        store(tmp_path / name, (rows([1, 2]), {}), shared=shared, topic=["same", name])
        for name in "ab"
    ]
    assert at(curve(both), 1, "pairs", "reached") == {(1, 1)}


@pytest.mark.parametrize(
    ("columns", "settings", "shared", "labels"),
    [
        ({}, {"budget": 90}, {}, ["budget: 60", "budget: 90"]),
        ({}, {"echo": False}, {"seed": 1}, ["seed: 0, echo: true", "seed: 1, echo: false"]),
        ({}, {}, {}, ["folder: a", "folder: b"]),
        ({}, {}, {"shard_size": 9}, ["folder: a", "folder: b"]),
        ({"goal": "avoid"}, {}, {"avoid": True}, ["avoid: false", "avoid: true"]),
        (
            {},
            {},
            {"vocabulary": list("abcdefghijkl")},
            ["vocabulary: none", "vocabulary: 12 entries"],
        ),
        ({"model": "other"}, {}, {}, [""]),
        ({"method": "gcg"}, {"name": "gcg", "budget": 9}, {}, [""]),
        ({"model": "other"}, {}, {"chat": True}, ["chat: false", "chat: true"]),
    ],
)
def test_each_is_labelled_by_how_it_differs_and_is_paired_with_the_other(
    folders, columns, settings, shared, labels
):
    seed = {"seed": 0}
    both = folders((rows([1, 2]), {}, seed), (rows([1, 1], **columns), settings, seed | shared))
    found = differences(both)
    assert set(found["condition"].to_pylist()) == set(labels)
    assert at(found, 1, "pairs", "difference") == {(2, 0.5), (2, -0.5)}


def test_long_settings_with_one_label_stay_apart(folders):
    words = [{"vocabulary": list(letters)} for letters in ("abcdefghijkl", "bcdefghijklm")]
    both = folders((rows([1]), {}, words[0]), (rows([1], method="gcg"), {}, words[1]))
    labels = {(f"vocabulary: 12 entries, folder: {name}",) for name in "ab"}
    assert at(curve(both), 1, "condition") == labels


def test_exact_answers_judge_only_their_own_condition(folders):
    proven = {"status": lambda pair, k: "reached" if k and not pair else "unreachable"}
    exact = rows([1, None], method="exhaustive", **proven)
    three = folders((exact, {}, {}), (rows([2, None]), {}, {}), (rows([2, None]), {}, AFTER))
    assert at(miss_rate(three), 1, "condition", "method", "missed") == {
        ("position: before", "auto", 1),
        ("position: before", "exhaustive", 0),
    }


@pytest.mark.parametrize(
    "name",
    ["best_known", "compression", "convergence", "curve_by_passes", "differences", "least_k"],
)
def test_one_folder_has_no_condition(folders, name):
    function, both = getattr(pipeline, name), folders((rows([1]), {}, {}), (rows([2]), {}, AFTER))
    alone = function(both[:1])
    assert alone == function(table_of(rows([1])))
    assert not [column for column in alone.column_names if "condition" in column]
    assert function(both)["condition"].unique().sort().to_pylist() == [
        "position: after",
        "position: before",
    ]


def test_released_folders_are_compared():
    both = [FIXTURES / f"version_{number}/results" for number in (1, 2)]
    found = [row for row in differences(both).to_pylist() if row["method"] == row["other_method"]]
    assert {row["pairs"] for row in found} <= {4, 5}
    assert {row["method"] for row in found} == {"auto", "soft", "exhaustive"}
    assert {row["condition"] for row in found} == {
        "budget: 1200",
        "any_of: also, template: {topic}{prompt}{state}, budget: 120",
    }


def test_what_cannot_be_compared_is_refused(folders, tmp_path):
    first, second = folders((rows([1, 2]), {}, {}), (rows([1, 2], "yz"), {}, {}))
    (tmp_path / "link").symlink_to(first)
    universal = shutil.copytree(FIXTURES / "version_2/universal", tmp_path / "universal")
    for given, message in (
        ([first, second], "no pair in common.*2 in .*same --pairs"),
        ([first, tmp_path / "link"], "named twice"),
        ([first, universal], "holds no outcomes"),
        ([first, tmp_path / "none"], "holds no results"),
        ([], "empty"),
    ):
        with pytest.raises(InputError, match=message):
            curve(given)
    with pytest.raises(InputError, match="in one list"):
        curve(first, second)
