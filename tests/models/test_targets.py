"""A target counts only if the model can write it, and an echo only if the bytes agree."""

import pytest
from transformers import ByT5Tokenizer

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.models.describe import describe
from pipeline.models.layout import EncoderDecoderLayout
from pipeline.settings.study import ModelSpec
from tests import tiny
from tests.models import styles


def layout_of(style, t5=False, **framing):
    words = ByT5Tokenizer() if style == "byt5" else styles.tokenizer(style)
    layout = tiny.layout(words, len(words), **framing)
    return EncoderDecoderLayout(layout.vocabulary, layout.framing, 0) if t5 else layout


@pytest.mark.parametrize("t5", [False, True])
@pytest.mark.parametrize("target", ["{", "a 猫 b", "a▁b"])
def test_a_target_that_the_tokenizer_cannot_spell_is_an_error(t5, target):
    with pytest.raises(PairError, match="cannot spell the target"):
        layout_of("pieces", t5).pose(Pair("0", "a", target))


@pytest.mark.parametrize("style", ["bytes", "pieces, legacy", "pieces, fallback"])
@pytest.mark.parametrize("target", ["{", " 猫", "\n", "  a", "<unk>", "b</s>"])
def test_any_other_target_is_spelt_exactly(style, target):
    layout = layout_of(style)
    assert layout.target_text(layout.pose(Pair("0", "a", target))) == target


def test_t5s_target_may_begin_with_a_space_that_it_does_not_write():
    layout = layout_of("pieces", t5=True)
    assert layout.target_text(layout.pose(Pair("0", "a", " b"))) == "b"


def test_a_target_may_stop_at_any_end_token_and_may_pass_none(tmp_path):
    network = styles.save(tmp_path, styles.tokenizer("bytes"), eos_token_id=2)
    network.generation_config.eos_token_id = [3, 0]
    network.generation_config.save_pretrained(tmp_path)
    layout = describe(ModelSpec(name=tmp_path)).layout
    for end, mark in ((2, "</s>"), (3, "<turn>"), (0, "<unk>")):
        assert layout.pose(Pair("0", "a", f"b{mark}")).target[-1] == end
        for pair in (Pair("0", "a", f"{mark}b"), Pair("0", "a", target_ids=[9, end, end])):
            with pytest.raises(PairError, match=f"past the end token '{mark}'"):
                layout.pose(pair)
    assert len(layout.pose(Pair("0", "a</s>", "<s>b")).target) == 2


@pytest.mark.slow
def test_impossible_targets_get_error_rows_and_lost_characters_one_warning(
    tmp_path, settings_of, caplog
):
    styles.save(tmp_path / "m", styles.tokenizer("pieces"))
    (tmp_path / "p.csv").write_text("state,target\na, b\nb {, {\n猫, </s>a\n<unk>, a\n")
    settings = settings_of(pairs=tmp_path / "p.csv", models=tmp_path / "m", lengths=[0])
    assert run_study(Study(**settings)).failed_pairs == 2
    rows = load_outcomes(tmp_path / "out").to_pylist()
    assert [row["status"] == "error" for row in rows] == [False, True, True, False]
    assert rows[1]["target"] == " {"
    (warning,) = [message for message in caplog.messages if "loses characters" in message]
    assert "reads 'b <unk>'. Pairs like this: 2" in warning
    with pytest.raises(InputError, match="cannot spell"):
        solve("a", "{", model=tmp_path / "m")


@pytest.mark.parametrize("style", ["bytes", "pieces, fallback", "byt5"])
def test_parts_of_characters_echo_only_the_same_bytes(style):
    vocabulary = layout_of(style).vocabulary
    cat = vocabulary.encode("猫")[-3:]
    assert b"".join(vocabulary.partial[token] for token in cat) == "猫".encode()
    assert vocabulary.echoes(cat).tolist() == sorted(cat)
    assert not vocabulary.partial.keys() & set(vocabulary.echoes(vocabulary.encode("a \n")))


@pytest.mark.parametrize("style", ["bytes", "pieces, fallback", "byt5"])
def test_ascii_excludes_parts_of_characters_and_no_ban_takes_them_for_text(style):
    parts = set(layout_of(style).vocabulary.partial)
    assert len(parts) == 128
    assert parts.isdisjoint(layout_of(style, ascii=True).vocabulary.allowed)
    assert parts.issubset(layout_of(style, ban=["\ufffd", " "]).vocabulary.allowed)
