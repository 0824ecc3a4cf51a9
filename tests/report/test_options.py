import re
import shutil
import subprocess

import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure

from pipeline.report import drawing
from pipeline.report.tables import as_latex, as_markdown
from pipeline.report.wording import Estimate
from tests.report.page import Page
from tests.simulated import outcomes, store

MODELS = {"a/gpt2": 124e6, "b/gpt2-medium": 355e6, "c/pythia-160m": 162e6, "c/twin": 162e6}
COLUMN = 'my "kind". x'
HOSTILE = [
    "[1] a_b & 50% #1 $x^2$ ~{y}",
    '*\\input{/nowhere} \\\\ --- `é` "q"',
    "a|b\n<script>&amp; ![x](http://x) 東京",
]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    least = [1, 1, 1, 2, 2, 2, 4, 4, None, None, None, None]
    arms = [
        (outcomes(least, model=model, parameters=int(size), method=method), {})
        for model, size in MODELS.items()
        for method in (["auto", "gcg"] if model == "a/gpt2" else ["auto"])
    ]
    columns = {
        COLUMN: ["=easy"] * 6 + ["hard"] * 5 + [""],
        "score": [str(number) for number in range(1, 13)],
        "lists": [[1]] * 12,
    }
    return store(tmp_path_factory.mktemp("results"), *arms, **columns)


@pytest.mark.usefixtures("undrawn")
def test_chosen_models_and_methods_in_their_order_split_by_a_column(reach, results, tmp_path):
    models = "--model", "pythia-160m", "--model", "a/gpt2"
    ending = reach(
        "report",
        results,
        *models,
        "--method",
        "auto",
        "--by",
        COLUMN,
        "--epsilon",
        "--out",
        tmp_path,
    )
    assert (ending.status, ending.out) == (0, f"{tmp_path}/report.html\n")
    assert not (results / "report.html").exists()
    page = Page(tmp_path)
    assert [row["model"] for row in page.table()] == ["pythia-160m", "gpt2"]
    assert "steers pythia-160m" in page.first_screen
    assert not re.search("gcg|gpt2-medium|best known", page.text)
    assert [(r["value"], r["pairs"], r["ε(4)"]) for r in page.table("split_by_my_kind_x")[:3]] == [
        ("=easy", "6", "0.0%"),
        ("hard", "5", "60.0%"),
        ("(empty)", "1", "100.0%"),
    ]
    assert page.sheet("split_by_my_kind_x")[0]["band"] == "'=easy"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "gpt-2"], "Did you mean 'gpt2'?"),
        (["--method", "gcgg"], "Did you mean 'gcg'?"),
        (["--by", "scores"], "Did you mean 'score'?"),
        (["--by", "lists"], "holds lists"),
        (["--model", "twin", "--method", "gcg"], "They have: auto."),
        (["--rename", "gpt-2=GPT-2"], "Did you mean 'gpt2'?"),
        (["--rename", "gpt2"], "gives no new name"),
        (["--rename", "gpt2= "], "gives no new name"),
        (["--rename", "gpt2=twin"], "two models would be called 'twin'"),
        (["--format", "jpg"], "'svg'"),
        (["--width", "nan"], "from 1.5 to 30"),
    ],
)
def test_a_mistaken_flag_is_refused(reach, results, flags, message):
    ending = reach("report", results, *flags)
    assert ending.status == 2
    assert message in ending.err
    assert not (results / "figures").exists()


@pytest.mark.slow
def test_the_figure_of_sizes_in_a_chosen_size_and_format(reach, results, tmp_path, monkeypatch):
    figures, render, save = [], drawing.render, Figure.savefig
    monkeypatch.setattr(
        drawing, "render", lambda chart: render(chart) if chart.name == "by_size" else {"png": b""}
    )
    monkeypatch.setattr(Figure, "savefig", lambda f, *a, **o: figures.append(f) or save(f, *a, **o))
    size = "--width", 5, "--height", 4
    reach("report", results, "--method", "auto", *size, "--format", "svg", "--out", tmp_path)
    assert {path.suffix for path in tmp_path.glob("figures/by_size.*")} == {".svg", ".csv"}
    assert 'width="360pt" height="288pt"' in (tmp_path / "figures/by_size.svg").read_text()
    assert "figures/by_size.svg" in Page(tmp_path).links

    axes = figures[0].axes[0]
    joined = [list(line.get_xdata()) for line in axes.lines if line.get_marker() == "None"]
    assert joined == [[124e6, 355e6], [162e6], [162e6]]
    assert not any(label.get_rotation() for label in axes.get_xticklabels())
    legend = [text.get_text() for text in figures[0].legends[0].get_texts()]
    assert legend == ["gpt2", "gpt2-medium", "pythia-160m", "twin"]


def test_a_new_name_is_shown_everywhere_but_in_the_data(reach, results, tmp_path, undrawn):
    renames = "--rename", "gpt2=GPT-2 <small>=1", "--rename", "gcg=GCG"
    assert reach("report", results, *renames, "--log", "--out", tmp_path).status == 0
    page, curve = Page(tmp_path), undrawn["curve"].plot
    assert {"GPT-2 <small>=1", "gpt2-medium"} <= set(map(curve.line, curve.rows))
    assert {"auto", "GCG", "best known"} == set(map(curve.panel, curve.rows))
    assert (curve.y[0], curve.log_y) == ("epsilon", True)
    assert "steers GPT-2 <small>=1 to" in page.text
    assert page.data["arms"][1].items() >= {"model": "GPT-2 <small>=1", "method": "GCG"}.items()
    assert page.sheet("curve")[0]["model"] == "a/gpt2"


def test_users_text_stays_text_in_markdown():
    source = as_markdown([{"method": text, "pairs": 1} for text in HOSTILE], "*a*")
    tokens = MarkdownIt("commonmark").enable("table").parse(source)
    cells = [token.children for token in tokens if token.type == "inline"]
    assert {child.type for children in cells for child in children} == {"text"}
    texts = ["".join(child.content for child in children) for children in cells]
    assert texts[2::2] == [*(text.replace("\n", "\\n") for text in HOSTILE), "*a*"]


def test_users_text_stays_text_in_latex():
    source = as_latex([{"method": text, "ε(1)": 1} for text in HOSTILE], "5%")
    assert (
        r"{[}1] a\_b \& 50\% \#1 \$x\textasciicircum{}2\$ \textasciitilde{}\{y\} & 1 \\" in source
    )
    assert r"{*}\textbackslash{}input\{/nowhere\}" in source
    assert r"\textbackslash{}u6771" in source
    assert r"\caption{5\%}\label{tab:reach-table}" in source


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_with_no_package(tmp_path):
    everything = "".join(map(chr, range(400)))
    cell = Estimate.of({"x": 0.5, "x_low": 0.4, "x_high": 0.6}, "x")
    table = as_latex([{"method": text, "ε(1)": cell} for text in (*HOSTILE, everything)], "±5% ␣…–")
    document = rf"\documentclass{{article}}\begin{{document}}{table}\end{{document}}"
    (tmp_path / "paper.tex").write_text(document, encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "paper.tex"]
    ending = subprocess.run(command, cwd=tmp_path, capture_output=True)
    assert ending.returncode == 0, ending.stdout[-1000:]
