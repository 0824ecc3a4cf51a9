"""GPT-2 models with random weights and a stand-in tokenizer, so that nothing is downloaded."""

from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, GPT2Config, PreTrainedTokenizerFast

SHAPES: dict[str, dict[str, Any]] = {
    "tiny": {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 1000, "initializer_range": 0.2},
    "gpt2": {"n_layer": 12, "n_embd": 768, "n_head": 12},
    "gpt2-xl": {"n_layer": 48, "n_embd": 1600, "n_head": 25},
}


def random_model(shape: str, dtype: torch.dtype) -> tuple[Any, Any]:
    """The network, and a tokenizer whose words are its ids: "7 12" is [7, 12]."""
    config = GPT2Config(bos_token_id=None, eos_token_id=None, **SHAPES[shape])
    torch.manual_seed(0)
    network = AutoModelForCausalLM.from_config(config, dtype=dtype).eval().requires_grad_(False)
    core = Tokenizer(models.WordLevel({str(i): i for i in range(config.vocab_size)}, "0"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return network, PreTrainedTokenizerFast(tokenizer_object=core)


def save_random_model(shape: str, folder: str, dtype: torch.dtype = torch.float32) -> str:
    for part in random_model(shape, dtype):
        part.save_pretrained(folder)
    return folder
