"""`reach pairs --add`"""

import pandas as pd
import pytest

from pipeline.pairs.read import read_pairs
from tests.workflows.corpus.test_draw import TEXT


@pytest.fixture
def draw(reach, folder, tmp_path):
    (tmp_path / "corpus.txt").write_text(TEXT)

    def run(name, states, *flags, status=0):
        usual = ["--model", folder, "--state-lengths", "4,7", "--out", tmp_path / name]
        ending = reach("pairs", tmp_path / "corpus.txt", *usual, "--states", states, *flags)
        assert ending.status == status, ending.err
        return ending.err if status else read_pairs(tmp_path / name).table.to_pylist()

    return run


def states_of(rows):
    return sorted({row["state"] for row in rows})


@pytest.mark.parametrize(
    ("name", "flags"),
    [("a.csv", ["--ids"]), ("a.jsonl", ["--targets", "top:2"]), ("a.parquet", ["--label", "a"])],
)
def test_added_states_follow_the_earlier_rows_and_are_those_of_a_larger_draw(
    draw, tmp_path, name, flags
):
    first, data = draw(name, 5, "--add", *flags), (tmp_path / name).read_bytes()
    draw(name, 8, "--add", *flags)
    rows = draw(name, 12, "--add", *flags)
    assert rows[: len(first)] == first
    assert (tmp_path / name).read_bytes().startswith(data) or name.endswith("parquet")
    assert states_of(rows) == states_of(draw(f"fresh.{name}", 12, *flags))
    assert (len(rows), len(states_of(rows))) == (len(first) // 5 * 12, 12)
    assert draw(name, 12, "--add", *flags) == rows == draw(name, 3, "--add", *flags)


@pytest.mark.parametrize("name", ["a.csv", "a.parquet"])
def test_nested_states_with_several_kinds_of_target_are_added_as_if_drawn_at_once(draw, name):
    flags = "--nested", "--targets", "other", "--targets", "ranks:0,3"
    draw(name, 3, *flags)
    rows = draw(name, 7, "--add", *flags)
    assert rows == draw(f"fresh.{name}", 7, *flags)
    assert [str(row["rank"] or "") != "" for row in rows[:3]][::2] == [False, True]


def test_a_users_edits_and_columns_are_kept(draw, tmp_path):
    first = draw("a.csv", 8)
    frame = pd.read_csv(tmp_path / "a.csv", keep_default_na=False).drop(index=1).assign(note="007")
    frame.loc[0, "state"], frame.loc[2, "target"] = "=reworded", "z"
    frame = pd.concat([frame, pd.DataFrame([{"id": "mine", "state": "so", "target": "a"}])])
    frame.to_csv(tmp_path / "a.csv", index=False, sep=";", encoding="utf-8-sig")
    edited = list(read_pairs(tmp_path / "a.csv"))
    rows = draw("a.csv", 12, "--add")
    assert list(read_pairs(tmp_path / "a.csv"))[:8] == edited
    assert [row["note"] for row in rows] == ["007"] * 7 + [""] * 5
    assert [row["pair_id"] for row in rows[8:]] == ["8-0", "9-0", "10-0", "11-0"]
    assert states_of(first + rows[8:]) == states_of(draw("fresh.csv", 12))


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--seed", 1], "--seed"),
        (["--ids"], "--ids"),
        (["--nested"], "--nested"),
        (["--targets", "other"], "--targets"),
        (["--state-lengths", "4,8"], "--state-lengths"),
        (["--targets", "top:1"], "--targets"),
        (["--targets", "next:2"], "--targets"),
    ],
)
def test_a_file_drawn_otherwise_is_refused_and_left_as_it_was(draw, tmp_path, flags, named):
    draw("a.csv", 6)
    data = (tmp_path / "a.csv").read_bytes()
    assert named in draw("a.csv", 9, "--add", *flags, status=2)
    assert (tmp_path / "a.csv").read_bytes() == data


def test_only_a_drawn_file_is_added_to_and_only_when_asked(draw, tmp_path):
    (tmp_path / "own.csv").write_text("state,target\nso,a\n")
    assert "did not draw it" in draw("own.csv", 4, "--add", status=2)
    draw("a.csv", 2)
    assert "--add" in draw("a.csv", 4, status=2)
