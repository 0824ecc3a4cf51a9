"""Tiny random models of many architectures, beyond those of `tiny.SHAPES`."""

_GQA = {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 8}
_EXPERTS = {"moe_intermediate_size": 16, "num_experts": 4, "num_experts_per_tok": 2}
_PER_LAYER = _GQA | {
    "vocab_size_per_layer_input": 36,
    "hidden_size_per_layer_input": 8,
    "layer_types": ["sliding_attention", "full_attention"],
    "num_kv_shared_layers": 0,
    "tie_word_embeddings": False,  # or it only repeats its last token
}
_GEMMA_3 = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "original_max_position_embeddings": 6,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
}

MORE_SHAPES = {
    "gptj": {"rotary_dim": 4},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]], "window_size": 4},
    "gpt_bigcode": {},
    "mpt": {},
    "phi": {"intermediate_size": 48},
    "phi3:long": _GQA | {"rope_parameters": _LONGROPE, "original_max_position_embeddings": 6},
    "starcoder2": _GQA,
    "cohere": _GQA,
    "granite": _GQA | {"embedding_multiplier": 3.0, "logits_scaling": 2.0},
    "gemma3": {
        "text_config": _GQA | _GEMMA_3 | {"vocab_size": 36, "initializer_range": 0.25},
        "vision_config": _GEMMA_3
        | {"hidden_size": 4, "intermediate_size": 4, "image_size": 8, "patch_size": 4},
        "image_token_index": 35,
        "mm_tokens_per_image": 4,
        "tie_word_embeddings": False,
    },
    "gemma3n_text": _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.0, 0.0]},
    "gemma4_text": _PER_LAYER | {"global_head_dim": 8},
    "mixtral": _GQA | {"num_local_experts": 4},
    "qwen3_moe": _GQA | _EXPERTS,
}
