"""Tiny random models, small enough to enumerate, and the naive answers to check against."""

from itertools import product

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from pipeline.config import Study
from pipeline.engine.scorer import Scorer
from pipeline.methods.table import rules_of
from pipeline.models.causal import CausalModel
from pipeline.models.vocabulary import Vocabulary
from pipeline.records import Pair
from pipeline.run.search import Search

LETTERS = "abcdefghijklmnopqrstuvwxyzAB .\n"
SPECIAL = len(LETTERS)  # the id of <s>
ROWS = SPECIAL + 5  # more than the tokenizer has, as in Pythia and Qwen
CONTEXT = 48

_LLAMA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
SHAPES = {
    "gpt2": {},
    "gpt_neox": {"intermediate_size": 48},
    "llama": _LLAMA,
    "mistral": _LLAMA | {"sliding_window": 4},
    "qwen2": _LLAMA,
    "qwen3": _LLAMA,
    "olmo2": _LLAMA,
    "gemma": _LLAMA,  # scales its embeddings
    "gemma2": _LLAMA | {"final_logit_softcapping": 2.0, "sliding_window": 4},
    "opt": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {},
    "mamba": {"state_size": 4},  # has no attention at all
}


def tokenizer(bos=False):
    """One token for each letter."""
    core = Tokenizer(models.WordLevel({c: i for i, c in enumerate([*LETTERS, "<s>"])}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", SPECIAL)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>")


def network(shape="gpt2", seed=0):
    config = AutoConfig.for_model(
        shape,
        vocab_size=ROWS,
        hidden_size=32,
        num_hidden_layers=2,
        num_attention_heads=4,
        max_position_embeddings=CONTEXT,
        initializer_range=0.25,  # large, so that a prompt matters
        bos_token_id=SPECIAL,
        eos_token_id=None,
        pad_token_id=None,
        **SHAPES[shape],
    )
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        built = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for name, parameter in built.named_parameters():
            if name.endswith(".bias"):  # Zeros would hide a dropped bias.
                parameter.normal_(0, 0.05)
    return built


def model(shape="gpt2", bos=False):
    return CausalModel(shape, "fp32", network(shape), Vocabulary(tokenizer(bos), ROWS))


def save(folder, shape="gpt2", seed=0):
    network(shape, seed).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def search(model, pairs, method="auto", scorer=None, **settings):
    """The outcomes of (state, target) pairs, or of `Pair`s, as one shard."""
    settings = {"lengths": [1, 2, 4]} | settings
    (rules,) = rules_of(Study(pairs="-", models=model.name, methods=[method], **settings))
    pairs = [p if isinstance(p, Pair) else Pair(str(i), *p) for i, p in enumerate(pairs)]
    return Search(rules, pairs).outcomes(model, scorer or Scorer(model))


def generated(network, ids, tokens):
    ids = torch.tensor([list(ids)])
    output = network.generate(
        ids, attention_mask=torch.ones_like(ids), do_sample=False, max_new_tokens=tokens
    )
    return output[0, ids.shape[1] :].tolist()


@torch.no_grad()
def least_length(model, state, target, longest, allowed=range(SPECIAL)):
    """By brute force, the length of the shortest prompt that works, or None."""
    for k in range(longest + 1):
        ids = torch.tensor([[*p, *state, *target[:-1]] for p in product(allowed, repeat=k)])
        said = model.network(ids).logits[:, -len(target) :].argmax(-1)
        if (said == torch.tensor(target)).all(1).any():
            return k
    return None
