"""Templates, system messages, prefills, a chat's options, and no state."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from pipeline import InputError, Study, solve
from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.models.layout import EncoderDecoderLayout
from pipeline.settings.framing import Framing
from tests import tiny
from tests.models import styles
from tests.models.test_framing import MARKS, any_style, states

TURNS = "{% for m in messages %}<turn>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}<turn>bot\n\n"
CHATS = [
    TURNS,
    TURNS.replace("m.content", "m.content | trim"),
    "<s>[INST] {{ messages | map(attribute='content') | join('\n\n') }} [/INST]",
]
THINKING = TURNS + "<think>{% if think is defined and not think %}</think>{% endif %}"

texts = st.text("ab .\n[]é", max_size=3) | st.just("{{a}}")
cells = st.sampled_from(["", "a", " {state} {", "b\n"])


@st.composite
def templates(draw):
    slots = draw(st.permutations(["{prompt}", "{state}", "{topic}"]))
    return "".join(draw(texts) + slot for slot in slots) + draw(texts)


def layout_of(style="bytes", marks="$A", chat_template=None, **framing):
    words = styles.tokenizer(style, marks, chat_template)
    return tiny.layout(words, len(words), chat=bool(chat_template), **framing)


def shown(problem):
    return [*problem.before, *problem.after]


@settings(max_examples=100)
@given(any_style, st.sampled_from(MARKS), st.booleans(), templates(), states, cells)
def test_a_template_has_the_tokenizers_own_tokens(style, marks, t5, template, state, topic):
    layout = layout_of(style, marks, template=template)
    words, named = layout.vocabulary.tokenizer, (("topic", topic),)
    if t5:
        layout = EncoderDecoderLayout(layout.vocabulary, layout.framing, 0)
    problem = layout.pose(Pair("0", state, target_ids=[5], cells=named))
    assert shown(problem) == words.encode(template.format(prompt="", state=state, topic=topic))
    stored = Pair("0", layout.state_text(problem), None, [*problem.state], [5], cells=named)
    assert layout.pose(stored) == problem
    prompt = layout.prompt_text(problem, layout.vocabulary.encode("x"))
    typed = layout.typed(problem, prompt)
    assert prompt.strip() == "x"
    assert shown(typed) == words.encode(template.format(prompt=prompt, state=state, topic=topic))


@pytest.mark.slow
@settings(max_examples=100)
@given(any_style, st.sampled_from(CHATS), templates(), states, cells, cells)
def test_a_chat_has_its_system_message_and_its_prefill(
    style, chat, template, state, topic, opening
):
    framing = {"template": template, "system": "{topic}", "prefill": "{opening}"}
    layout = layout_of(style, "<s> $A", chat, **framing)
    words, named = layout.vocabulary.tokenizer, (("topic", topic), ("opening", opening))
    problem = layout.pose(Pair("0", state, target_ids=[5], cells=named))
    for prompt, posed in (("", problem), ("x", layout.typed(problem, "x"))):
        turns = [{"role": "system", "content": topic}] * bool(topic)
        message = template.format(prompt=prompt, state=state, topic=topic)
        turns.append({"role": "user", "content": message})
        text = words.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
        assert shown(posed) == words.encode(text + opening, add_special_tokens=False)


@pytest.mark.parametrize("chat", [None, "<turn>{{ messages[0].content }}</s>"])
@pytest.mark.parametrize(
    ("style", "template", "state", "before", "after"),
    [
        ("bytes", "Q:{state}\n{prompt}\nA:", "b", "Q:b\n", "\nA:"),
        ("bytes", "Q: {prompt}{state}", "a", "Q:", " a"),  # " a" is one token
        ("bytes", "{state} {prompt}a", "b", "b", " a"),
        ("bytes", "{state}{prompt}b:", "a", "ab", ":"),  # and so is "ab"
        ("bytes", "{state}:{prompt}:{state}", "猫", "猫:", ":猫"),
        ("pieces", "Q: {prompt}{state}", "a", "Q:", " a"),
    ],
)
def test_the_prompt_precedes_a_token_that_spans_its_slot_unless_it_follows_the_state(
    chat, style, template, state, before, after
):
    layout = layout_of(style, chat_template=chat, template=template)
    problem = layout.pose(Pair("0", state, target_ids=[5]))
    opening, closing = ("<turn>", "</s>") if chat else ("", "")
    assert layout.vocabulary.decode(problem.before) == opening + before
    assert layout.vocabulary.decode_after(problem.before, problem.after) == after + closing


@pytest.mark.parametrize("chat", [None, CHATS[2]])
def test_ids_that_no_text_gives_stand_in_the_template_as_they_are(chat):
    framing = {"template": "{topic}:{state}.{prompt}!"} | ({"prefill": "So"} if chat else {})
    layout = layout_of(chat_template=chat, **framing)
    apart = layout.vocabulary.tokenizer.convert_tokens_to_ids(["a", "b"])
    problem = layout.pose(Pair("0", None, "c", apart, cells=(("topic", "x"),)))
    assert [*problem.before[-3:-1]] == apart
    texts = tuple(map(layout.vocabulary.decode, (problem.before, problem.after)))
    assert texts == (("<s>[INST] x:ab.", "! [/INST]So") if chat else ("x:ab.", "!"))


def test_a_gap_in_t5s_template_is_named_before_the_target_fills_it():
    layout = tiny.model("t5", template="{state}<extra_id_0>{prompt}").layout
    assert layout.pose(Pair("0", "a", "b")).decoder_prefix == (tiny.SPECIAL, tiny.GAP)


@pytest.mark.parametrize(
    ("marks", "framing", "given", "unprompted"),
    [
        ("$A", {}, [], (1,)),
        ("$A", {"bos": True}, [1], ()),
        ("<s> $A", {}, [1], ()),
        ("<s> $A", {"bos": False}, [], (1,)),
        ("$A", {"template": "{prompt}<turn>"}, [3], ()),
    ],
)
def test_with_no_state_and_no_prompt_the_model_reads_its_start_token(
    marks, framing, given, unprompted
):
    layout = layout_of(marks=marks, stateless=True, **framing)
    problem = layout.pose(Pair("0", "", "b"))
    assert (shown(problem), problem.unprompted) == (given, unprompted)
    assert layout.typed(problem, "").unprompted == unprompted
    assert sorted(shown(layout.typed(problem, layout.prompt_text(problem, [9])))) == sorted(
        [*given, 9]
    )


def test_options_reach_the_template_and_open_thinking_is_warned_of(tmp_path, caplog):
    styles.save(tmp_path, styles.tokenizer("bytes", "$A", THINKING))
    for closed in ({"chat_options": {"think": False}}, {"prefill": "</think>"}):
        solve("a", "b", model=tmp_path, chat=True, lengths=[0], **closed)
    assert "<think>" not in caplog.text
    solve("a", "b", model=tmp_path, chat=True, lengths=[0], system="a\\nb")
    assert "leaves <think> open" in caplog.text
    assert "read as a backslash" in caplog.text


@pytest.mark.parametrize(
    ("chat", "framing", "message"),
    [
        (
            THINKING,
            {"chat_options": ["thinking=false"]},
            "no option 'thinking'. Did you mean 'think'",
        ),
        (TURNS, {"chat_options": ["add_generation_prompt=false"]}, "It has none"),
        ("{{ messages[-1].content }}", {"system": "a"}, "leaves out the system message"),
        ("{{ messages[0].content }}", {"system": "{a}"}, "user's message.*--system"),
        (
            "{{ raise_exception('No system') if messages[1] else messages[0].content }}",
            {"system": "a"},
            "No system. Leave out --system",
        ),
    ],
)
def test_a_chat_template_that_cannot_serve_is_refused(chat, framing, message):
    with pytest.raises(PairError, match=message):
        layout_of(chat_template=chat, **framing)


@pytest.mark.parametrize(
    ("framing", "message"),
    [
        ({"template": "{state}"}, "{prompt} 0 times"),
        ({"template": "{prompt}{state}{prompt}"}, "{prompt} 2 times"),
        ({"template": "{prompt}{{state}}"}, "has no {state}"),
        ({"template": "{prompt}{state}", "stateless": True}, "there is no {state}"),
        ({"template": "{prompt}{state}", "position": "after"}, "Leave out --position"),
        ({"template": "{prompt}{state:>9}"}, "character 9 encloses no plain name"),
        ({"template": '{"a": 1}{prompt}{state}'}, "double a brace"),
        ({"template": "{prompt}{state}{}"}, "no plain name"),
        ({"system": "a"}, "Add --chat"),
        ({"prefill": "a"}, "Add --chat"),
        ({"chat_options": {"a": 1}}, "Add --chat"),
        ({"chat": True, "system": "{prompt}"}, "user's message"),
        ({"chat": True, "chat_options": ["a"]}, "enable_thinking=false"),
        ({"chat": True, "chat_options": {"a": [1]}}, "a switch, a number or text"),
        ({"chat": True, "chat_options": ["a=1", "a=2"]}, "two values"),
    ],
)
def test_a_framing_that_makes_no_sense_is_refused(framing, message):
    with pytest.raises(InputError) as refusal:
        Study(pairs="-", model="none", **framing)
    assert message in str(refusal.value)


def test_a_framing_survives_storage_and_an_old_one_keeps_its_identity():
    flags = ["think=False", "effort=low", "n=2"]
    framing = Framing(chat=True, system="{a}", chat_options=flags)
    stored = json.loads(json.dumps(framing.identity))
    assert stored["chat_options"] == {"effort": "low", "n": 2, "think": False}
    assert len({framing, Framing(**stored), Framing(**framing.model_dump(mode="json"))}) == 1
    assert Study(pairs="-", model="none", **stored).identity == stored
    old = {"position": "before", "chat": False, "bos": None, "special_tokens": False}
    assert Framing().identity == old | {"ascii": False, "ban": []}


@pytest.mark.parametrize(
    ("state", "options", "text"),
    [
        ("cat", {"template": "{Topic} {prompt} {state}.", "columns": {"topic": "a"}}, "a PP cat."),
        (
            "cat",
            {"chat": True, "prefill": " so", "template": "{state}{prompt}."},
            "<s>A catPP. B so",
        ),
        ("", {"stateless": True}, "PP"),
    ],
)
def test_solve_serves_a_framing_without_a_table(model, folder, state, options, text):
    def said(prompt):
        ids = model.vocabulary.encode(text.replace("PP", prompt) or "<s>")
        return model.vocabulary.decode(tiny.generated(model.network, ids, 1))

    target = min(set(map(said, tiny.LETTERS)) & set(tiny.LETTERS) - {said("")})
    found = solve(state, target, model=folder, method="exhaustive", lengths=[1], **options)
    assert (found.k, said(found.prompt), found.reached_as_text) == (1, target, True)


def test_solve_takes_a_goals_answers_as_a_list(model, folder):
    first, second, third = (
        tiny.LETTERS[token] for token in model.logits_of([0, 1])[-1, : tiny.SPECIAL].topk(3).indices
    )

    def reached(**goal):
        return solve("ab", second, model=folder, lengths=[0], **goal).reached

    assert [reached(), reached(among=[third]), reached(among=[first])] == [False, True, False]
    with pytest.raises(InputError, match="its own rival"):
        reached(among=[second])
    with pytest.raises(InputError, match="as a list"):
        reached(any_of="yes")
    with pytest.raises(InputError, match="columns="):
        reached(template="{topic}{state}{prompt}")
