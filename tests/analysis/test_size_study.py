"""The page on model size says what its committed lengths give."""

import csv
import re

import numpy as np
import pytest

from benchmarks.model_size import FOLDER, recompute

pytestmark = pytest.mark.slow


def plain_slope(family):
    with (FOLDER / "models.csv").open() as models, (FOLDER / "least_k.csv").open() as lengths:
        sizes = {r["model"]: int(r["parameters"]) for r in csv.DictReader(models)}
        main = ("800", "echo", "other")
        rows = [
            r
            for r in csv.DictReader(lengths)
            if (r["budget"], r["method"], r["target_kind"]) == main
        ]
    own = [model for model in sizes if family in model]
    means = [np.mean([int(row[model]) for row in rows]) for model in own]
    return np.polyfit(np.log10([sizes[model] for model in own]), means, 1)[0]


def test_the_main_test_is_as_the_page_gives_it(capsys):
    recompute()
    printed = capsys.readouterr().out.split("echo, other targets")[1]
    page = FOLDER.with_suffix(".md").read_text().replace("\N{MINUS SIGN}", "-")
    for family in ("gpt2", "pythia"):
        slope, interval = re.search(rf"{family},.*: (\S+) (\(.*\))", printed).groups()
        assert float(slope) == pytest.approx(plain_slope(family), abs=0.005)
        assert f"**{slope}** {interval}" in page
