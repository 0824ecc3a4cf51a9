"""Where each architecture keeps its parts, and what its configuration says of them."""

from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Architecture:
    # Within the base model:
    blocks: str
    final_norm: str
    # Within a block:
    attention: str
    attention_output: str
    attention_norm: str
    # The layers that give queries, keys and values: one for each, or one for all three, whose
    # output runs through the three kinds in turn or through the key heads in turn.
    projections: tuple[str, ...]
    fused: Literal["by_kind", "by_head"] | None = None
    mlp: tuple[str, ...] = ("mlp",)


_HUB_EXPERTS = ("deepgemm", "deepgemm_megamoe", "sonicmoe")
_LLAMA = Architecture(
    blocks="layers",
    final_norm="norm",
    attention="self_attn",
    attention_output="self_attn.o_proj",
    attention_norm="input_layernorm",
    projections=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
)

# Architectures in which positions meet through causal softmax attention alone.
ARCHITECTURES = {
    "gpt2": Architecture("h", "ln_f", "attn", "attn.c_proj", "ln_1", ("attn.c_attn",), "by_kind"),
    "gpt_neox": Architecture(
        blocks="layers",
        final_norm="final_layer_norm",
        attention="attention",
        attention_output="attention.dense",
        attention_norm="input_layernorm",
        projections=("attention.query_key_value",),
        fused="by_head",
    ),
    "falcon": Architecture(
        blocks="h",
        final_norm="ln_f",
        attention="self_attention",
        attention_output="self_attention.dense",
        attention_norm="input_layernorm",
        projections=("self_attention.query_key_value",),
        fused="by_head",
    ),
    "opt": replace(
        _LLAMA,
        blocks="decoder.layers",
        final_norm="decoder.final_layer_norm",
        attention_output="self_attn.out_proj",
        attention_norm="self_attn_layer_norm",
        mlp=("fc1", "fc2"),
    ),
    "phi3": replace(_LLAMA, projections=("self_attn.qkv_proj",), fused="by_kind"),
    "gemma3": replace(_LLAMA, blocks="language_model.layers", final_norm="language_model.norm"),
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "olmo2"), _LLAMA),
    **dict.fromkeys(("gemma", "gemma2", "gemma3_text"), _LLAMA),
}


def has_known_blocks(config: Any) -> bool:
    """Whether `ARCHITECTURES` describes this variant."""
    text = config.get_text_config()
    if config.model_type == "opt":  # opt-350m has its norms and its head's input elsewhere.
        return bool(text.do_layer_norm_before and text.word_embed_proj_dim == text.hidden_size)
    unusual = (getattr(text, name, False) for name in ("alibi", "use_bidirectional_attention"))
    return config.model_type in ARCHITECTURES and not any(unusual)


def scales_with_batch(config: Any) -> bool:
    """Whether its rotary positions are scaled by a batch's longest sequence, once that is long."""
    rotation = getattr(config.get_text_config(), "rope_parameters", None) or {}
    return rotation.get("rope_type") in ("longrope", "dynamic")


def architecture_of(network: Any) -> Architecture:
    return ARCHITECTURES[network.config.model_type]


def blocks_of(network: Any) -> Any:
    return network.base_model.get_submodule(architecture_of(network).blocks)


def positions_of(config: Any) -> int:
    """The longest sequence that the model takes, or 0 if it states no limit."""
    text, names = config.get_text_config(), ("max_position_embeddings", "max_seq_len")
    return next(filter(None, (getattr(text, name, None) for name in names)), 0)


def rough_parameters(config: Any) -> int:
    """From the shape of a plain Transformer."""
    text = config.get_text_config()
    width, layers = getattr(text, "hidden_size", 1024), getattr(text, "num_hidden_layers", 24)
    return int(12 * layers * width**2 + text.vocab_size * width)


def names_hub_kernel(config: Any) -> bool:
    """For its attention or its experts."""
    return any(
        "/" in str(each._attn_implementation) or each._experts_implementation in _HUB_EXPERTS
        for each in (config, config.get_text_config())
    )
