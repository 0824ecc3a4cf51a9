"""With no prompt, the model sees exactly what the tokenizer or the chat template gives."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import InputError, solve
from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.models.layout import EncoderDecoderLayout
from pipeline.models.vocabulary import Vocabulary
from pipeline.settings.framing import Framing
from tests import tiny
from tests.models import styles

MESSAGE = "messages[0].content"
INST = "[INST] {{ messages[0].content }} [/INST]"
TEMPLATES = [
    INST,
    "{{ MESSAGE }}",
    "<s>[INST]{{ MESSAGE }}[/INST]",
    "<turn>user\n{{ MESSAGE }}</s>\n<turn>bot\n",
    "<s><turn>user\n\n{{ MESSAGE | trim }}\n\nbot:",
    "Q: {{ MESSAGE | upper | replace('\n', ' ') }} A:",
    "{{ MESSAGE | tojson }} ",
    "{% if 'b' in MESSAGE %}<turn>b{% endif %} {{ MESSAGE.strip() }}. Again: {{ MESSAGE }}\n.",
]
MARKS = ["$A", "<s> $A", "$A </s>", "<turn> <s> $A", "<turn> <turn> $A </s> <turn>"]

any_style, any_position = st.sampled_from([*styles.STYLES]), st.sampled_from(["before", "after"])
states = st.lists(st.sampled_from([*"ab .\n[]é猫", "</s>"]), min_size=1, max_size=7).map("".join)


def layout_of(style, marks="$A", template=None, **framing):
    words = styles.tokenizer(style, marks, template and template.replace("MESSAGE", MESSAGE))
    return tiny.layout(words, len(words), chat=bool(template), **framing)


def asked(words, state):
    chat = [{"role": "user", "content": state}]
    return words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]


@settings(max_examples=120)
@given(any_style, st.sampled_from(MARKS), any_position, st.booleans(), states)
def test_a_state_has_the_tokenizers_own_marks(style, marks, position, t5, state):
    layout = layout_of(style, marks, position=position)
    words = layout.vocabulary.tokenizer
    if t5:
        layout = EncoderDecoderLayout(layout.vocabulary, layout.framing, 0)
    problem = layout.pose(Pair("0", state, target_ids=[5]))
    assert [*problem.before, *problem.after] == words.encode(state)
    own = len(words.encode(state, add_special_tokens=False)) * (position == "after")
    assert len(problem.before) == marks.split().index("$A") + own


@pytest.mark.slow
@settings(max_examples=250)
@given(any_style, st.sampled_from(TEMPLATES), any_position, states)
def test_a_chat_has_the_templates_own_tokens(style, template, position, state):
    layout = layout_of(style, "<s> $A", template, position=position)
    problem = layout.pose(Pair("0", state, target_ids=[5]))
    expected = asked(layout.vocabulary.tokenizer, state)
    assert [*problem.before, *problem.after] == expected == [*layout.typed(problem, "").after]
    stored = Pair("0", layout.state_text(problem), None, [*problem.state], [5])
    assert layout.pose(stored) == problem


@pytest.mark.parametrize(
    ("style", "template", "position", "state", "before", "after"),
    [
        ("bytes", INST, "before", "b", "[INST] ", "b [/INST]"),
        ("bytes", INST, "before", "a", "[INST]", " a [/INST]"),  # " a" is one token
        ("bytes", INST, "after", "a", "[INST] a", " [/INST]"),
        ("bytes", "Q\n\n{{ MESSAGE }}", "before", "b", "Q\n\n", "b"),  # "\n\n" is now two tokens
        ("bytes, unsplit", "{{ MESSAGE }}\nA", "after", "猫.", "猫.\n", "A"),  # ".\n" is one
        ("bytes", "Q:{{ MESSAGE | trim | upper }}:A", "after", " b ", "Q:B", ":A"),
        ("bytes", "Q:{{ MESSAGE | trim | upper }}:A", "before", " b ", "Q:", "B:A"),
        ("pieces", INST, "before", "a", "[INST]", " a [/INST]"),
        ("pieces, legacy", INST, "after", "b ", "[INST] b  ", "[/INST]"),  # "  " is one token
    ],
)
def test_the_prompt_stands_just_outside_the_tokens_of_the_message(
    style, template, position, state, before, after
):
    layout = layout_of(style, template=template, position=position)
    problem = layout.pose(Pair("0", state, target_ids=[5]))
    assert layout.vocabulary.decode(problem.before) == before
    assert layout.vocabulary.decode_after(problem.before, problem.after) == after


@pytest.mark.parametrize("position", ["before", "after"])
def test_a_tokenizer_that_takes_a_messages_marks_as_text_is_followed(position):
    words = styles.tokenizer.__wrapped__("bytes", "$A", "<turn>{{ messages[0].content }}</s>")
    words.sanitize_control_tokens = True
    layout = tiny.layout(words, len(words), chat=True, position=position)
    problem = layout.pose(Pair("0", "a</s>", "b"))
    assert [*problem.before, *problem.after] == asked(words, "a</s>")
    assert (problem.before == (3,)) if position == "before" else (problem.after == (2,))


def test_ids_in_a_chat_are_framed_as_their_text_unless_no_text_gives_them():
    layout = layout_of("pieces", template=INST)
    words = layout.vocabulary.tokenizer
    problem = layout.frame(layout.vocabulary.encode("a b"), [5])
    assert [*problem.before, *problem.after] == asked(words, "a b")
    apart = words.convert_tokens_to_ids(["b", "a", "b"])
    problem = layout.frame(apart, [5])
    assert [*problem.after[:3]] == apart
    assert words.decode(problem.before + problem.after) == "[INST] bab [/INST]"


@pytest.mark.parametrize(
    ("marks", "bos", "opening"),
    [("<turn> <s> $A", True, (3, 1)), ("<turn> <s> $A", False, (3,)), ("<turn> $A", True, (1, 3))],
)
def test_bos_adds_or_removes_only_its_own_mark(marks, bos, opening):
    assert layout_of("bytes", marks, bos=bos).opening == opening


def test_a_state_that_the_template_refuses_is_an_error_of_its_pair():
    picky = "{% if 'b' in MESSAGE %}{{ raise_exception('No b') }}{% endif %}{{ MESSAGE }}"
    with pytest.raises(PairError, match="template fails: No b"):
        layout_of("bytes", template=picky).pose(Pair("0", "b", "a"))


@pytest.mark.parametrize(
    ("marks", "template", "rows", "cause"),
    [
        ("$A", "<turn>{{ messages[0].content }}", 3, "no embedding for"),
        ("$A <turn>", None, 3, "no embedding for '<turn>'"),
        ("$A", "{{ messages[0].text }}", 300, "leaves out the user's message"),
        ("$A", "{{ raise_exception('Needs a system') }}", 300, "template fails: Needs a system"),
    ],
)
def test_a_framing_that_cannot_work_is_refused(tmp_path, marks, template, rows, cause):
    styles.save(tmp_path, styles.tokenizer("bytes", marks, template), vocab_size=rows)
    with pytest.raises(InputError, match=cause):
        solve("a", "b", model=tmp_path, chat=bool(template))


def test_marks_that_the_model_lacks_and_is_never_shown_do_no_harm(tmp_path):
    tiny.save(tmp_path)
    words = tiny.tokenizer()
    words.add_tokens([f"<{n}>" for n in range(tiny.ROWS - len(words))] + ["cab"])
    words.add_special_tokens({"bos_token": "<new>"})
    words.save_pretrained(tmp_path)
    assert solve("ab", "c", model=tmp_path, method="exhaustive", lengths=[1]).error is None


def test_t5_ends_its_input_as_its_tokenizer_does():
    words = styles.tokenizer("pieces", "$A")
    vocabulary = Vocabulary(words, len(words), Framing())
    assert EncoderDecoderLayout(vocabulary, Framing(), 0).closing == ()
