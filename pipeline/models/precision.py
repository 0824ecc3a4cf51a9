"""The precisions that weights are held in, quantised ones too, and the memory that they take."""

import copy
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from inspect import getmodule
from typing import Any
from unittest.mock import patch

import torch
from torch import nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import AutoHfQuantizer
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from pipeline.core.errors import InputError, gist

DTYPES = {
    "fp64": torch.float64,
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
}

# Subclasses of nn.Linear that compute just what it does. Transformers' loader passes them over.
_PLAIN_SUBCLASSES = ("FalconLinear",)
# Small layers that bitsandbytes cannot stand in for: Mamba reads the weight of the first without
# calling it, and latent attention gives the second an input of four dimensions.
_UNFIT = ("dt_proj", "kv_b_proj")
_ASIDE = (nn.Embedding, nn.Conv2d, nn.Conv3d)  # The convolutions are those of a vision tower.
_MOST_LEFT_OUT = 0.1  # of the weights in the model's other matrices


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
    quantised = set() if precision in DTYPES else _int8_weights(network)
    bits = stored_quantisation(config).get("bits", 4 if precision.endswith("4") else 8)
    wide = [*(network._keep_in_fp32_modules or ())] if dtype == torch.float16 else []

    def size(name: str, weight: torch.Tensor) -> int:
        if id(weight) in quantised:
            return int(weight.numel() * bits // 8)
        return weight.numel() * (4 if set(wide) & set(name.split(".")) else dtype.itemsize)

    return network.num_parameters(), sum(size(*each) for each in network.named_parameters())


def stored_quantisation(config: Any) -> dict[str, Any]:
    """A checkpoint's own settings, which win over whatever its loader is asked for."""
    configs = config, config.get_text_config(decoder=True)
    found: Any = next(filter(None, (getattr(c, "quantization_config", None) for c in configs)), {})
    return dict(found if isinstance(found, dict) else found.to_dict())


def quantised_as(config: Any) -> str | None:
    """Such as int8, nf4 or gptq-4bit. None for a checkpoint that is not quantised."""
    settings = stored_quantisation(config)
    if not settings:
        return None
    if settings.get("load_in_8bit"):
        return "int8"
    if settings.get("load_in_4bit"):
        return str(settings.get("bnb_4bit_quant_type", "fp4"))
    method = settings.get("quant_method", "an unknown form")
    bits = f"-{settings['bits']}bit" if "bits" in settings else ""
    return f"{getattr(method, 'value', method)}{bits}"


def check_loadable(config: Any, name: str) -> None:
    """Refuses a quantised checkpoint that the installed packages cannot read."""
    try:
        quantiser = AutoHfQuantizer.from_config(stored_quantisation(config), pre_quantized=True)
        with suppress(RuntimeError):  # It wants a GPU, which a worker may have.
            quantiser.validate_environment(device_map=None, weights_only=True)
    except (ImportError, ValueError) as error:
        raise InputError(
            f"{name} is quantised as {quantised_as(config)}, which cannot be loaded here: "
            f"{gist(error)}. Install what it needs, or use a checkpoint that is not quantised."
        ) from None


def check_int8(skeleton: Any, name: str) -> None:
    """Refuses a model whose large layers int8 would leave as they are."""
    if layer := _beyond_bitsandbytes(skeleton):
        raise InputError(
            f"{name} cannot run in int8: large layers of it, such as {layer}, are in a form that "
            "bitsandbytes cannot quantise. Use bf16, fp16 or fp32."
        )


def left_by_the_loader(skeleton: Any) -> bool:
    """Whether Transformers' loader, unaided, leaves large layers unquantised."""
    return bool(_passed_over(skeleton) or _beyond_bitsandbytes(skeleton))


@contextmanager
def quantising(skeleton: Any, name: str) -> Iterator[BitsAndBytesConfig]:
    """Within this, `from_pretrained` with these settings quantises all of `_int8_weights`."""
    check_int8(skeleton, name)
    with ExitStack() as stack:
        for kind in _passed_over(skeleton):
            stack.enter_context(patch.object(getmodule(kind), kind.__name__, nn.Linear))
        yield BitsAndBytesConfig(load_in_8bit=True, llm_int8_skip_modules=_kept(skeleton))


def fit_for_search(network: Any) -> None:
    """Makes bitsandbytes' layers give the same logits in any batch, and give gradients.

    int8's outliers are picked over a whole batch, so with any threshold but 0 a sequence's logits
    would depend on its neighbours and on its own later tokens, and no success would replay.
    Its quantiser for CUDA ignores strides, and Mamba hands it a transposed input.
    On a CPU with bf16, a 4-bit layer repacks its weights for a kernel that has no gradient.
    """
    logging.getLogger("bitsandbytes").setLevel(logging.ERROR)
    for layer in network.modules():
        if hasattr(getattr(layer, "state", None), "threshold"):
            layer.state.threshold = 0.0
            layer.register_forward_pre_hook(lambda _, inputs: inputs[0].contiguous())
        if hasattr(layer, "support_avx512bf16_for_cpu"):
            layer.support_avx512bf16_for_cpu = False


def _int8_weights(skeleton: Any) -> set[int]:
    """The `id` of each weight that int8 replaces, in a model that is not quantised yet."""
    linear = ((name, each) for name, each in skeleton.named_modules() if _is_linear(each))
    kept = _kept(skeleton)
    return {id(each.weight) for name, each in linear if should_convert_module(name, kept)}


def _passed_over(skeleton: Any) -> set[type]:
    """The kinds of layer that int8 replaces and Transformers' loader alone would not."""
    return {type(each) for each in skeleton.modules() if type(each).__name__ in _PLAIN_SUBCLASSES}


def _beyond_bitsandbytes(skeleton: Any) -> str | None:
    """The largest of the layers that are not linear ones, if they are experts or hold much."""
    head, linear, others = skeleton.get_output_embeddings(), 0, {}
    for path, layer in skeleton.named_modules():
        size = sum(each.numel() for each in layer.parameters(recurse=False) if each.ndim > 1)
        if size and layer is not head and not isinstance(layer, _ASIDE):
            if _is_linear(layer):
                linear += size
            else:
                others[path] = size
    left, experts = sum(others.values()), [path for path in others if "experts" in path]
    large = experts or [*others] * (left > _MOST_LEFT_OUT * (linear + left))
    return max(large, key=others.__getitem__, default=None)


def _is_linear(layer: nn.Module) -> bool:
    kind = type(layer)
    return kind is nn.Linear or isinstance(layer, Conv1D) or kind.__name__ in _PLAIN_SUBCLASSES


def _kept(skeleton: Any) -> list[str]:
    """The head, what would overflow (T5's `wo`), and what would fail."""
    kept = [*_UNFIT, *(skeleton._keep_in_fp32_modules or ())]
    return list(HfQuantizer.get_modules_to_not_convert(skeleton, kept, add_default_skips=True))
