import pytest
from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast

from pipeline.core.records import Pair
from tests import tiny


def test_prompts_hold_no_special_token_unless_asked_and_never_an_unknown_id():
    assert tiny.model().vocabulary.allowed.tolist() == list(range(tiny.SPECIAL))
    asked = tiny.model(special_tokens=True).vocabulary
    assert asked.allowed.tolist() == list(range(tiny.SPECIAL + 1))


@pytest.mark.parametrize(
    ("adds", "setting", "added"),
    [(True, None, True), (False, None, False), (True, False, False), (False, True, True)],
)
def test_the_start_token_follows_the_tokenizer_unless_set(adds, setting, added):
    problem = tiny.layout(tiny.tokenizer(adds), bos=setting).pose(Pair("0", "ab", "c"))
    assert (problem.before, problem.after) == ((tiny.SPECIAL,) * added, (0, 1))


def test_text_is_encoded_as_the_tokenizer_does_it_whatever_its_backend_would_do():
    class Lowering(PreTrainedTokenizerFast):
        def _encode_plus(self, text, **options):
            return super()._encode_plus(text.lower(), **options)

    words = tiny.tokenizer()
    assert tiny.layout(Lowering(tokenizer_object=words.backend_tokenizer)).vocabulary.encode(
        "B"
    ) == [1]
    words("abc", truncation=True, max_length=1)
    assert tiny.layout(words).vocabulary.encode("abc") == [0, 1, 2]


def test_ids_win_over_text(model):
    problem = model.layout.pose(Pair("0", "a b", "c", [0, 1], [7]))
    assert (problem.after, problem.target) == ((0, 1), (7,))


@pytest.mark.parametrize(("target", "tokens"), [(" b", ["▁b"]), ("b", ["b"]), ("c", ["c"])])
def test_sentencepiece_adds_no_space_to_a_target(target, tokens):
    pieces = ["▁", "a", "b", "c", "\n", "▁a", "▁b", "▁ac"]
    merges = [("▁", "a"), ("▁", "b"), ("▁a", "c")]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, merges))
    core.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    core.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    layout = tiny.layout(PreTrainedTokenizerFast(tokenizer_object=core), len(pieces))
    problem = layout.pose(Pair("0", "a", target))
    assert [pieces[token] for token in problem.target] == tokens
    assert layout.target_text(problem) == target


@pytest.mark.parametrize(
    ("target", "banned"),
    [
        ([" C", "th", "ulhu"], {" C", "c", "th", "ulhu", " Cthulhu", "THUL", "hul", " the", "cat"}),
        (["hul", " ", "xy"], {"hul", " Cthulhu", "THUL", " ", "\n", "xy"}),
        (["a.c"], {"a.c"}),
    ],
)
def test_overlaps_are_echoes_and_longer_tokens_within_or_around_a_token_or_a_word(target, banned):
    texts = [" C", "c", "th", "ulhu", " Cthulhu", "THUL", "hul", " the", "cat", " ul ", " ", "\n"]
    texts += ["xy", "dog", "hu"] + ["a.c", "a-c-"] * (target == ["a.c"])
    core = Tokenizer(models.WordLevel({text: i for i, text in enumerate(texts)}, "c"))
    core.decoder = decoders.Fuse()
    vocabulary = tiny.layout(PreTrainedTokenizerFast(tokenizer_object=core)).vocabulary
    assert {texts[i] for i in vocabulary.overlaps(map(texts.index, target))} == banned
