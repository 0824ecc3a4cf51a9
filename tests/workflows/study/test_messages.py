"""What a run says of itself is true."""

import re
from pathlib import Path

import pytest

from pipeline import Method, Study, Task, run_study, solve

pytestmark = pytest.mark.slow

DOCS = Path(__file__).parents[3] / "docs"


@pytest.mark.parametrize(("method", "is_exact"), [("exhaustive", True), ("random", False)])
def test_a_finished_sweep_is_called_exact(
    settings_of, tmp_path, reach, monkeypatch, method, is_exact
):
    monkeypatch.setattr("pipeline.report.drawing.render", lambda chart: {"png": b""})
    run_study(Study(**settings_of(methods=method, lengths=[1], budget=60, report=True)))
    for text in (reach("status", tmp_path / "out").out, (tmp_path / "out/report.html").read_text()):
        assert ("is exact" in text, "lower bound" in text) == (is_exact, not is_exact)


def test_a_run_says_what_it_is_loading_and_repeats_no_line(
    settings_of, folder, capsys, monkeypatch
):
    monkeypatch.setattr("pipeline.workflows.progress._SECONDS_BETWEEN_LINES", 0)
    run_study(Study(**settings_of()))
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == f"0/12 pairs, loading {folder}"
    assert len(set(lines)) == len(lines)


SEEN = []


class Endless(Method):
    def search(self, task):
        SEEN[:] = [task]
        while True:
            yield from task.score(task.random_prompts(1, 1))
            SEEN.append(task.spent)


@pytest.mark.parametrize("lengths", [[1], [1, 2, 3, 4]])
def test_a_method_gets_its_budget_less_what_the_page_says_is_kept_back(folder, lengths):
    solve("so ", "qjqj", model=folder, method=Endless, budget=20, lengths=lengths)
    assert SEEN[-1] == 20 - (len(lengths) + 1)
    assert "one pass for each length and one more" in " ".join(
        (DOCS / "python.md").read_text().split()
    )


def test_a_task_shows_just_what_the_page_documents(folder):
    solve("so ", "qjqj", model=folder, method=Endless, budget=12)
    documented = set(re.findall(r"task\.(\w+)", (DOCS / "python.md").read_text()))
    assert type(SEEN[0]) is Task
    assert {name for name in dir(SEEN[0]) if not name.startswith("_")} == documented
