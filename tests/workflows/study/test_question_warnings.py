"""Questions that answer themselves get one warning before the run, and sound ones get none."""

import re

import pytest
from tokenizers import processors

from pipeline import Study, solve
from pipeline.core.records import Pair
from pipeline.models.describe import describe
from pipeline.models.layout import Layout
from pipeline.workflows.study.questions import warn_of_questions
from tests import tiny

NETWORK, END = tiny.network(), tiny.SPECIAL + 1
SOUND = [Pair(f"sound {n}", "ab", "c", answers=("d",), cells=(("x", "a"),)) for n in range(500)]


def tokenizer(marks="$A"):
    words = tiny.tokenizer()
    words.add_special_tokens({"eos_token": "</s>"})
    ids = [("<s>", tiny.SPECIAL), ("</s>", END)]
    words.backend_tokenizer.post_processor = processors.TemplateProcessing(marks, None, ids)
    return words


def warn(marks, settings, odd):
    study = Study(pairs="-", model=NETWORK, tokenizer=tokenizer(marks), workers=0, **settings)
    last = Pair(**{"pair_id": "odd", "state": "ab", "target": "c", "cells": (("x", "a"),)} | odd)
    warn_of_questions([*SOUND, last], describe(study.models[0], study), study)


@pytest.mark.parametrize(
    ("marks", "settings", "odd", "expected"),
    [
        ("$A", {"among": "r"}, {"target": "no", "answers": ("yes", "not")}, "'odd'.*'not' begins"),
        ("$A", {"among": "r"}, {"target": "not", "answers": ("no",)}, "'no' begins"),
        ("$A", {"among": "r"}, {"target_ids": [0], "answers": ("ab",)}, "'ab' begins"),
        ("$A", {"among": "r"}, {"target": "a", "answers": ("Ab", " ab")}, None),
        ("$A", {"any_of": "r"}, {"target": "no", "answers": ("not",)}, None),
        ("$A", {"template": "{prompt}{state} A. "}, {}, "template ends in the white space ' '"),
        ("$A", {"template": "{prompt}{state} {x}"}, {"cells": (("x", ""),)}, "white space.*'odd'"),
        ("$A", {"template": "{prompt}{state}\n"}, {"target": " c"}, "white space.*'odd'"),
        ("$A", {"template": "{prompt}{state}\n"}, {}, None),
        ("$A", {"chat": True, "prefill": "so "}, {}, "prefill ends in"),
        ("$A", {"chat": True, "template": "{prompt}{state} "}, {}, None),
        ("<s> $A", {"template": "<s>{prompt}{state}"}, {}, "<s> twice"),
        ("<s> $A", {"template": "<s>{prompt}{state}", "bos": False}, {}, None),
        ("$A", {"bos": True}, {"state": "<s>ab"}, "<s> twice.*'odd'"),
        ("<s> $A", {}, {"state_ids": [tiny.SPECIAL, 1]}, "<s> twice.*'odd'"),
        ("$A </s>", {}, {}, "</s> stands just before.*tokenizer that adds none"),
        ("$A", {}, {"state": "ab</s>"}, "</s> stands just before.*'odd'.*Remove it"),
        ("$A", {"chat": True, "prefill": "{x}"}, {"cells": (("x", "a</s>"),)}, "</s> stands"),
        ("$A", {}, {"state": "a</s>b"}, None),
        ("</s> $A", {"stateless": True}, {}, None),
    ],
)
def test_one_odd_pair_among_many_is_found(caplog, marks, settings, odd, expected):
    warn(marks, settings, odd)
    assert len(caplog.messages) == bool(expected)
    assert not expected or re.search(expected, caplog.messages[0])


def test_few_pairs_are_posed(monkeypatch):
    posed, pose = [], Layout.pose
    monkeypatch.setattr(Layout, "pose", lambda *given: posed.append(given) or pose(*given))
    warn("$A", {"among": "r"}, {})
    assert 0 < len(posed) < len(SOUND) / 10


def test_solve_and_a_dry_run_warn(folder, pairs_file, tmp_path, reach, caplog):
    solve("ab", "c", model=folder, among=["cd"], lengths=[0])
    assert "the rival 'cd' begins the other" in caplog.text
    given = "--pairs", pairs_file, "--model", folder, "--out", tmp_path / "out", "--dry-run"
    assert "white space" in reach("run", *given, "--template", "{prompt}{state}. ").err
