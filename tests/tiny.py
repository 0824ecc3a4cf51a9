"""Tiny random models, small enough to enumerate, and the naive answers to check against."""

from functools import cache
from itertools import product

import torch
import transformers
from packaging.version import Version
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForSeq2SeqLM,
    PreTrainedTokenizerFast,
)

from pipeline.core.records import Outcome, Pair
from pipeline.engine.requests import Parallel
from pipeline.methods.registry import searches_of
from pipeline.models.layout import EncoderDecoderLayout, Layout
from pipeline.models.model import Model
from pipeline.models.vocabulary import Vocabulary
from pipeline.runtime.runtime import Runtime
from pipeline.search.shard import search_shard
from pipeline.settings.framing import Framing
from pipeline.settings.study import Study
from pipeline.verifier.replay import replay_alone
from pipeline.verifier.verdict import Replay

LETTERS = "abcdefghijklmnopqrstuvwxyzAB .\n"
SPECIAL = len(LETTERS)  # the id of <s>
END, GAP = SPECIAL + 1, SPECIAL + 2  # in T5, whose <pad> is SPECIAL
ROWS = SPECIAL + 5  # more than the tokenizer has, as in Pythia and Qwen
CONTEXT = 48
CHAT = "<s>A {{ messages[0].content }}{% if add_generation_prompt %} B{% endif %}"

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
    "gemma2": _LLAMA
    | {"final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "sliding_window": 4},
    "gemma3_text": _LLAMA
    | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "phi3": _LLAMA,
    "opt": {"ffn_dim": 48},
    "falcon": {},  # as in Falcon-7b
    # After a colon stands a variant of the architecture.
    "falcon:40b": {"new_decoder_architecture": True, "num_kv_heads": 2},
    "falcon:alibi": {"alibi": True, "multi_query": False, "parallel_attn": False, "bias": True},
    "opt:350m": {"ffn_dim": 48, "word_embed_proj_dim": 16},
    "bloom": {},
    "mamba": {"state_size": 4},  # has no attention at all
}
PADDED = ("falcon:alibi", "opt:350m", "bloom", "mamba")
# In an older Transformers, Falcon and Gemma 2 fail the fast forward's self-check.
TOO_NEW = ("falcon", "falcon:40b", "gemma2") * (Version(transformers.__version__) < Version("5.27"))
PADDED += TOO_NEW
PACKED = [shape for shape in SHAPES if shape not in PADDED]


def tokenizer(bos=False):
    """One token for each letter."""
    core = Tokenizer(models.WordLevel({c: i for i, c in enumerate([*LETTERS, "<s>"])}, "<s>"))
    core.pre_tokenizer = pre_tokenizers.FixedLength(1)
    core.decoder = decoders.Fuse()
    if bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", SPECIAL)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", chat_template=CHAT)


def network(shape="gpt2", seed=0):
    config = AutoConfig.for_model(
        shape.partition(":")[0],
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
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        built = AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
        for name, parameter in built.named_parameters():
            if name.endswith((".bias", "output_scale")):  # Zeros would hide a dropped term.
                parameter.normal_(0, 0.05)
    return built


def t5_tokenizer():
    """The letters, then T5's special tokens. It ends every text with </s>."""
    marks = ["<pad>", "</s>", "<extra_id_0>", "<extra_id_1>"]
    core = Tokenizer(models.WordLevel({c: i for i, c in enumerate([*LETTERS, *marks])}, "<pad>"))
    core.pre_tokenizer, core.decoder = pre_tokenizers.FixedLength(1), decoders.Fuse()
    core.add_special_tokens(marks)
    core.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", END)])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def t5_network(seed=0):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 2, "num_heads": 4}
    marks = {"pad_token_id": SPECIAL, "decoder_start_token_id": SPECIAL, "eos_token_id": None}
    config = AutoConfig.for_model("t5", vocab_size=ROWS, initializer_factor=2.0, **sizes, **marks)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        return AutoModelForSeq2SeqLM.from_config(config).eval().requires_grad_(False)


def layout(words, rows=ROWS, **framing):
    return Layout(Vocabulary(words, rows, Framing(**framing)), Framing(**framing))


def model(shape="gpt2", adds_bos=False, **framing):
    if shape != "t5":
        return Model(shape, "fp32", network(shape), layout(tokenizer(adds_bos), **framing))
    vocabulary = Vocabulary(t5_tokenizer(), ROWS, Framing(**framing))
    return Model(
        shape, "fp32", t5_network(), EncoderDecoderLayout(vocabulary, Framing(**framing), SPECIAL)
    )


def save(folder, shape="gpt2", seed=0):
    parts = (
        (t5_network(seed), t5_tokenizer()) if shape == "t5" else (network(shape, seed), tokenizer())
    )
    for part in parts:
        part.save_pretrained(folder)
    return folder


def search(model, pairs, method="auto", runtime=None, **settings):
    """The outcomes of (state, target) pairs, or of `Pair`s, as one shard."""
    rows = tables(model, pairs, method, runtime, **settings)["outcomes"].to_pylist()
    return [Outcome(**row) for row in rows]


def tables(model, pairs, method="auto", runtime=None, **settings):
    settings = {"lengths": [1, 2, 4]} | settings
    (search,) = searches_of(Study(pairs="-", models=model.name, methods=[method], **settings))
    pairs = [p if isinstance(p, Pair) else Pair(str(i), *p) for i, p in enumerate(pairs)]
    runtime = runtime or Runtime(model)
    return runtime.run(search_shard(search, runtime, pairs))


def answers(runtime, requests):
    """The replies to requests that are made in the same round."""

    def ask(request):
        return (yield request)

    def ask_all():
        return (yield Parallel([ask(request) for request in requests]))

    return runtime.run(ask_all())


def replay(model, problem, prompt):
    return replay_alone(model, Replay(problem, prompt))()


def generated(network, ids, tokens, vectors=None):
    """What `generate` writes: after the ids, or in T5's decoder and after the name of any gap."""
    ids = torch.tensor([list(ids)], device=network.device)
    inputs = {"input_ids": ids} if vectors is None else {"inputs_embeds": vectors}
    skipped = ids.shape[1] if vectors is None else 0
    if network.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = ids.new_tensor([[SPECIAL] + [GAP] * (GAP in ids)])
        skipped = inputs["decoder_input_ids"].shape[1]
    options = {"attention_mask": torch.ones_like(ids), "do_sample": False, "max_new_tokens": tokens}
    return network.generate(**inputs, **options)[0, skipped:].tolist()


@torch.no_grad()
def written_after(model, row):
    """What `generate` writes after an outcome's prompt, be it tokens or vectors, and its state."""
    network, layout, soft = model.network, model.layout, row.prompt_embeddings
    prompt = [0] * len(soft) if soft else row.prompt_ids or []
    ids = [*layout.opening, *prompt, *row.state_ids, *layout.closing]
    if not soft:
        return generated(network, ids, len(row.target_ids))
    vectors = network.get_input_embeddings()(torch.tensor([ids], device=network.device))
    vectors[0, len(layout.opening) :][: len(soft)] = torch.tensor(soft).to(vectors)
    return generated(network, ids, len(row.target_ids), vectors)


def least_length(model, state, target, longest, allowed=range(SPECIAL)):
    """By brute force, the length of the shortest prompt that works, or None."""
    for k in range(longest + 1):
        prompts, said = every_answer(model.network, (*state, *target[:-1]), k)
        works = (said[:, -len(target) :] == torch.tensor(target)).all(1)
        if (works & torch.isin(prompts, torch.tensor(allowed)).all(1)).any():
            return k
    return None


@cache
@torch.no_grad()
def every_answer(network, following, k):
    """Every prompt of k letters, and the model's choice at each position behind it."""
    ids = torch.tensor([[*prompt, *following] for prompt in product(range(SPECIAL), repeat=k)])
    return ids[:, :k], network(ids).logits.argmax(-1)
