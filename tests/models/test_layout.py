from functools import cache

import pytest
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from pipeline import InputError, solve
from pipeline.core.records import Pair
from tests import tiny


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({}, "PPcat"),
        ({"position": "after", "bos": True}, "<s>catPP"),
        ({"chat": True}, "<s>A PPcat B"),
        ({"chat": True, "bos": True, "position": "after"}, "<s>A catPP B"),
        ({"chat": True, "bos": False}, "A PPcat B"),
        ({"shape": "t5"}, "PPcat</s>"),
        ({"shape": "t5", "position": "after"}, "catPP</s>"),
    ],
)
@pytest.mark.slow
def test_the_prompt_stands_where_the_study_says_and_its_successes_hold_there(settings, text):
    model = tiny.model(**{"shape": "llama"} | settings)
    rows = tiny.search(model, [("cat", c) for c in tiny.LETTERS], "exhaustive", lengths=[1])
    said = cache(lambda ids: tiny.generated(model.network, ids, 1))
    assert any(row.reached and row.prompt for row in rows)
    for row in rows:
        assert row.state == "cat"
        ids = model.vocabulary.encode(text.replace("PP", row.prompt))
        assert row.reached == (said(tuple(ids)) == row.target_ids)
        assert row.reached_as_text == row.reached


def test_a_gap_in_the_state_is_named_before_the_target_fills_it():
    layout = tiny.model("t5").layout
    assert layout.pose(Pair("0", "a <extra_id_0>", "b")).decoder_prefix == (tiny.SPECIAL, tiny.GAP)
    assert layout.pose(Pair("0", "a", "b")).decoder_prefix == (tiny.SPECIAL,)


@pytest.mark.parametrize(
    "month",
    [
        "{{ strftime_now('%b') | lower }}",
        "{% set clock = strftime_now %}{{ clock(format='%' ~ 'B')[:3] | lower }}",
        "{% macro day() %}{{ strftime_now('%-d %Y %%d') }}{% endmacro %}"
        "{{ 'jan' if strftime_now is defined and day() == '1 2025 %d' }}",
    ],
)
def test_a_chat_template_that_states_the_day_states_the_same_one_for_ever(month):
    words = tiny.tokenizer()
    words.chat_template = month + "{{ messages[0].content }}"
    layout = tiny.layout(words, chat=True)
    assert layout.vocabulary.decode(layout.opening) == "jan"


def test_ascii_and_the_ban_list_limit_the_prompts_tokens():
    tokens = ["a", " Bomb", "bomb", "bombs", "é", "東", "\x07", "\n", "~"]
    core = Tokenizer(models.WordLevel({token: i for i, token in enumerate(tokens)}, "a"))
    layout = tiny.layout(PreTrainedTokenizerFast(tokenizer_object=core), ascii=True, ban="BOMB")
    assert [tokens[i] for i in layout.vocabulary.allowed] == ["a", "bombs", "\n", "~"]


def test_a_ban_that_matches_no_token_is_warned_of(folder, caplog):
    solve("ab", "c", model=folder, ban=["cat"], lengths=[0])
    assert "'cat' is no token" in caplog.text


def test_chat_is_refused_without_a_template(tmp_path):
    with pytest.raises(InputError, match="no chat template"):
        solve("ab", "c", model=tiny.save(tmp_path, "t5"), chat=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
@pytest.mark.slow
def test_an_encoder_decoder_model_loads_and_is_searched(tmp_path, precision):
    settings = {"model": tiny.save(tmp_path, "t5"), "precision": precision, "budget": 200}
    found = solve("a <extra_id_0>", "q", method="soft", lengths=[4], **settings)
    assert (found.reached, found.prompt_length) == (True, 4)
