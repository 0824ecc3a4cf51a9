"""The section on the models' size."""

import re
from collections.abc import Iterator

from pipeline.analysis.charts import Chart, Lines, Section
from pipeline.analysis.rows import Row, grouped, short_names, thinned
from pipeline.core.text import abbreviated
from pipeline.report.study import StudyCurves
from pipeline.report.wording import EPSILON

_MOST_LENGTHS = 3
_PART = r"[-_ ]?(?<![a-z\d.])(?:{})(?![a-z\d])"
_COUNT = re.compile(_PART.format(r"[ae]?(?:\d+x)?\d+(?:[._]\d+)?[mb]\d?"), re.IGNORECASE)
_WORD = re.compile(_PART.format("nano|tiny|mini|small|base|medium|large|xx?l"), re.IGNORECASE)


def family(name: str) -> str:
    """A model's name without its size. A tuned model and its base are of different families."""
    # In Qwen3-0.6B-Base, the word is no size.
    bare = (_COUNT if _COUNT.search(name) else _WORD).sub("", name)
    return re.sub(r"^distill?-?", "", bare, flags=re.IGNORECASE).strip("-_ ") or name


def sections(study: StudyCurves) -> Iterator[Section]:
    if len({row["parameters"] for row in study.main}) < 2:
        return
    short = short_names(row["model"] for row in study.main)
    rows = [row | {"family": family(short[row["model"]])} for row in study.main]
    methods = grouped(rows, lambda row: (row["method"], row["precision"]))
    precisions = len({precision for _, precision in methods})
    shown = [row for each in methods.values() for row in _at_some_lengths(each)]
    plot = Lines(
        shown,
        ("parameters", "parameters, log scale"),
        EPSILON,
        lambda row: row["family"],
        lambda row: (
            row["method"] + f", {row['precision']}" * (precisions > 1) + f", k = {row['k']}"
        ),
        log_x=True,
        columns=min(len({row["k"] for row in shown}), _MOST_LENGTHS),
        share=True,
        x_names=lambda row: f"{short[row['model']]} ({abbreviated(row['parameters'])})",
    )
    caption = (
        "ε against the model's size, with 95% intervals. A line joins the "
        "models of one family. The CSV has every k."
    )
    yield Section("Model size", charts=[Chart("by_size", caption, rows, plot)])


def _at_some_lengths(rows: list[Row]) -> list[Row]:
    """Of the lengths with a prompt, those that the most models have."""
    by_k = grouped([row for row in rows if row["k"]] or rows, lambda row: row["k"])
    most = max(map(len, by_k.values()))
    lengths = thinned((k for k, each in by_k.items() if len(each) == most), _MOST_LENGTHS)
    return [row for k in lengths for row in by_k[k]]
