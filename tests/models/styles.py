"""Small tokenizers in the styles that real models use. Each merges across spaces or line breaks."""

import json
from functools import cache

from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

MARKS = ["<unk>", "<s>", "</s>", "<turn>"]
_MERGES = [("_", "a"), ("_", "_"), ("a", "b"), ("_", "["), ("^", "^"), (".", "^"), ("]", "a")]


def _bpe(alphabet, space, newline, **options):
    spelt = str.maketrans({"_": space, "^": newline})
    merges = [(left.translate(spelt), right.translate(spelt)) for left, right in _MERGES]
    tokens = [*MARKS, *alphabet, *map("".join, merges)]
    return Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges, **options))


def _byte_level(**options):
    core = _bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), "Ġ", "Ċ")
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(**options), decoders.ByteLevel()
    return core


def _sentencepiece(scheme, byte_fallback=False):
    alphabet = ["▁", "\n", *map(chr, range(33, 123))]  # which lacks the braces, as T5's does
    alphabet += [f"<0x{byte:02X}>" for byte in range(256)] * byte_fallback
    core = _bpe(alphabet, "▁", "\n", unk_token="<unk>", byte_fallback=byte_fallback)
    if scheme == "legacy":
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        core.normalizer = normalizers.Sequence(steps)
    else:
        core.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=1)])
    return core


def _normalising(core):
    core.normalizer = normalizers.NFKC()
    return core


STYLES = {
    "bytes": lambda: _byte_level(add_prefix_space=False),
    "bytes, unsplit": lambda: _byte_level(add_prefix_space=False, use_regex=False),
    "bytes, spaced": lambda: _byte_level(add_prefix_space=True),
    "bytes, normalising": lambda: _normalising(_byte_level(add_prefix_space=False)),
    "pieces": lambda: _sentencepiece("first"),
    "pieces, always spaced": lambda: _sentencepiece("always"),
    "pieces, legacy": lambda: _sentencepiece("legacy", byte_fallback=True),
    "pieces, fallback": lambda: _sentencepiece("first", byte_fallback=True),
}


@cache
def tokenizer(style, marks="$A", template=None):
    """`marks` says what it puts around a text, as in "<s> $A </s>"."""
    core = STYLES[style]()
    core.add_special_tokens(MARKS)
    core.post_processor = processors.TemplateProcessing(
        marks, None, [(mark, i) for i, mark in enumerate(MARKS)]
    )
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return PreTrainedTokenizerFast(tokenizer_object=core, **names)


def save(folder, words, shape="llama", **changes):
    """A random model for the tokenizer, saved with it."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    usual = {"vocab_size": len(words), "intermediate_size": 16, "initializer_range": 0.3}
    config = AutoConfig.for_model(shape, **sizes | usual | {"eos_token_id": 2} | changes)
    network = AutoModelForCausalLM.from_config(config).eval()
    network.save_pretrained(folder)
    words.save_pretrained(folder)
    return network


def save_renumbered(folder, words, network):
    """The same model, with all tokens but the marks numbered backwards."""
    order = [*range(len(MARKS)), *reversed(range(len(MARKS), len(words)))]
    described = json.loads(words.backend_tokenizer.to_str())
    vocabulary = described["model"]["vocab"]
    vocabulary |= {token: order[number] for token, number in vocabulary.items()}
    core = Tokenizer.from_str(json.dumps(described))
    names = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": words.chat_template}
    PreTrainedTokenizerFast(tokenizer_object=core, **names).save_pretrained(folder)
    weights = network.state_dict()
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name] = weights[name][order]
    network.save_pretrained(folder, state_dict=weights)
