"""The precisions that weights are held in, and the memory that they take."""

import copy
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM

from pipeline.core.errors import InputError, gist
from pipeline.models.quantisation import int8_layers, stored_quantisation

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}


def float_type(config: Any, precision: str, on_gpu: bool) -> torch.dtype:
    """Of the weights that are not quantised."""
    if precision in DTYPES:
        return DTYPES[precision]
    if not on_gpu:
        return torch.float32
    return torch.float16 if precision == "int8" else DTYPES[half_precision(config)]


def half_precision(config: Any) -> str:
    # A model that was trained in bf16, as T5 was, may overflow in fp16.
    return "bf16" if config.dtype == torch.bfloat16 or config.is_encoder_decoder else "fp16"


def auto_class(config: Any) -> Any:
    return AutoModelForSeq2SeqLM if config.is_encoder_decoder else AutoModelForCausalLM


def skeleton(config: Any, name: str, trust_remote_code: bool) -> Any:
    """The model's modules, with no memory for their weights."""
    try:
        with torch.device("meta"):
            options = {"trust_remote_code": trust_remote_code}
            return auto_class(config).from_config(copy.deepcopy(config), **options)
    except Exception as error:  # Each architecture raises its own.
        raise InputError(
            f"{name} cannot be built from its configuration: {gist(error)}. Check its config.json, "
            "and that Transformers can load it."
        ) from None


def weight_bytes(
    config: Any, precision: str, *, trust_remote_code: bool, on_gpu: bool = True
) -> tuple[int, int]:
    """The number of parameters and the memory that they take, with no weight loaded."""
    network = skeleton(config, config.name_or_path, trust_remote_code)
    dtype = float_type(config, precision, on_gpu)
    quantised = set() if precision in DTYPES else {id(each.weight) for each in int8_layers(network)}
    bits = stored_quantisation(config).get("bits", 4 if precision.endswith("4") else 8)
    wide = [*(network._keep_in_fp32_modules or ())] if dtype == torch.float16 else []

    def size(name: str, weight: torch.Tensor) -> int:
        if id(weight) in quantised:
            return int(weight.numel() * bits // 8)
        return weight.numel() * (4 if set(wide) & set(name.split(".")) else dtype.itemsize)

    return network.num_parameters(), sum(size(*each) for each in network.named_parameters())
