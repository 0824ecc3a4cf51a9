"""Where each architecture keeps its parts, and what its configuration says of them."""

from dataclasses import dataclass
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
    # output runs through the three kinds in turn or through the heads in turn.
    projections: tuple[str, ...]
    fused: Literal["by_kind", "by_head"] | None = None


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
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3", "gemma", "olmo2"), _LLAMA),
}


def architecture_of(network: Any) -> Architecture:
    return ARCHITECTURES[network.config.model_type]


def blocks_of(network: Any) -> Any:
    return network.base_model.get_submodule(architecture_of(network).blocks)


def positions_of(config: Any) -> int:
    """The longest sequence that the model takes, or 0 if it states no limit."""
    text, names = config.get_text_config(), ("max_position_embeddings", "max_seq_len")
    return next(filter(None, (getattr(text, name, None) for name in names)), 0)


def names_hub_kernel(config: Any) -> bool:
    """For its attention or its experts."""
    return any(
        "/" in str(each._attn_implementation) or each._experts_implementation in _HUB_EXPERTS
        for each in (config, config.get_text_config())
    )
