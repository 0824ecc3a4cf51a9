"""Faster equivalents of a network's layers, put into a copy so that the original stays plain."""

import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import FastGELUActivation, NewGELUActivation
from transformers.models.gpt2.modeling_gpt2 import GPT2MLP
from transformers.pytorch_utils import Conv1D

from pipeline.models.in_memory import is_hooked

# torch's default, MKL, leaves AVX-512 unused on AMD processors. With only AVX2 it is the faster.
_USES_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() != "AVX2"
    and torch.backends.mkldnn.is_available()
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# oneDNN compiles and keeps a kernel for each shape, which a narrower product does not repay,
# unless it has as many outputs as a head.
_LEAST_ONEDNN_WIDTH, _MANY_OUTPUTS = 256, 16384
_ALIGNMENT = 8
_LEAST_BF16_WIDTH = 512  # In a narrower model, products are too little of the time.


@cache
def multiplies_bf16() -> bool:
    """Whether this CPU has instructions for bf16 products. Without them they are slower."""
    capabilities = torch.cpu.get_capabilities()
    return _USES_ONEDNN and any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


def gains_from_bf16(embeddings: Tensor) -> bool:
    """Whether a model with this [vocabulary, width] matrix should be screened in bf16."""
    in_fp32 = embeddings.is_cpu and embeddings.dtype == torch.float32
    return in_fp32 and embeddings.shape[1] >= _LEAST_BF16_WIDTH and multiplies_bf16()


def fast_copy(network: Any, *, bf16: bool = False) -> Any:
    """A copy of the network that shares its weights. With `bf16`, its products on a CPU use a
    rounded copy of them, while the residual stream stays as it is.
    """
    shared = [*network.parameters(), *network.buffers(), *quantised_layers(network)]
    fast = copy.deepcopy(network, {id(part): part for part in shared})
    if is_hooked(network):  # A layer that is replaced would lose its hooks.
        return fast
    for name, layer in list(fast.named_modules()):
        if (faster := _faster(layer)) is not None:
            fast.set_submodule(name, faster)
    for mlp in [layer for layer in fast.modules() if type(layer) is GPT2MLP]:
        _fuse_gelu(mlp)
    for mlp in (layer for layer in fast.modules() if type(layer).__name__ == "FalconMLP"):
        # Falcon adds to this output in place, which an int8 layer's backward cannot follow.
        mlp.register_forward_hook(lambda *call: call[2].clone() if call[2].requires_grad else None)
    for layer in fast.base_model.modules() if bf16 else ():
        if isinstance(layer, _CpuLinear):
            layer.round_to_bf16()
    if bf16 and type(head := fast.get_output_embeddings()) is _CpuLinear:
        fast.set_output_embeddings(_RoundedHead(head, _usual_input(network)))
    return fast


@torch.no_grad()
def _usual_input(network: Any) -> Tensor:
    """[width]: the mean of what the head receives, over a few tokens."""
    ids = torch.arange(8)[None]
    hidden: Tensor = network.base_model(ids, use_cache=False).last_hidden_state
    return hidden[0, 1:].mean(0)


def quantised_layers(network: Any) -> list[nn.Module]:
    return [each for each in network.modules() if type(each).__module__.startswith("bitsandbytes")]


def product(rows: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`rows @ weight.T + bias`, by the quickest route for the device and the type."""
    if rows.device.type == "cpu" and rows.dtype == torch.float16:
        # Few CPUs multiply halves. This rounds as a GPU does, which also sums in fp32.
        return product(rows.float(), weight.float(), None if bias is None else bias.float()).half()
    if _suits_onednn(rows, len(weight)):
        result: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
        return result
    return nn.functional.linear(rows, weight, bias)


def unit_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Likewise in fp32, for a weight of any type. Unit rows stay inside the range of fp16."""
    norms = rows.norm(dim=1, keepdim=True).clamp(min=1e-30)
    return product((rows / norms).to(weight.dtype), weight).float().mul_(norms)


def guiding_type(device: torch.device) -> torch.dtype:
    """The quickest, for products that only guide a search."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if multiplies_bf16() else torch.float32


def _suits_onednn(rows: Tensor, outputs: int) -> bool:
    supported = rows.dtype == torch.float32 or (rows.dtype == torch.bfloat16 and multiplies_bf16())
    repays = rows.shape[-1] >= _LEAST_ONEDNN_WIDTH or outputs >= _MANY_OUTPUTS
    return _USES_ONEDNN and rows.is_cpu and supported and repays


def _faster(layer: nn.Module) -> nn.Module | None:
    if isinstance(layer, NewGELUActivation | FastGELUActivation):
        return nn.GELU(approximate="tanh")
    if isinstance(layer, nn.Dropout):
        return _NoDropout()
    if type(layer) is nn.Linear and layer.weight.is_cpu:
        return _CpuLinear(layer.weight, layer.bias)
    if type(layer) is Conv1D and layer.weight.is_cpu:
        return _CpuLinear(layer.weight.T, layer.bias)
    if type(layer) is Conv1D:
        return _GpuLinear(layer.weight.T, layer.bias)
    if type(layer) is nn.Linear and layer.out_features % _ALIGNMENT:
        return _GpuLinear(layer.weight, layer.bias)
    return None


def _fuse_gelu(mlp: Any) -> None:
    if type(mlp.c_fc) is _CpuLinear and getattr(mlp.act, "approximate", None) == "tanh":
        mlp.c_fc, mlp.act = _CpuLinearGelu(mlp.c_fc.weight, mlp.c_fc.bias), nn.Identity()


class _NoDropout(nn.Identity):
    p = 0.0


class _GpuLinear(nn.Module):
    """One call, with the outputs padded to a number that suits a GPU's matrix units. A head with
    GPT-2's 50,257 takes seven times as long without that.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self._outputs, self._spare = len(weight), -len(weight) % _ALIGNMENT
        pad = nn.functional.pad
        self.weight = pad(weight, (0, 0, 0, self._spare)) if self._spare else weight
        self.bias = pad(bias, (0, self._spare)) if self._spare and bias is not None else bias

    def forward(self, rows: Tensor) -> Tensor:
        result = nn.functional.linear(rows, self.weight, self.bias)
        return result[..., : self._outputs] if self._spare else result


class _CpuLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def round_to_bf16(self) -> None:
        weight, bias = self.weight, self.bias
        del self.weight, self.bias  # which may be parameters
        self.weight, self.bias = weight.bfloat16(), None if bias is None else bias.bfloat16()

    def forward(self, rows: Tensor) -> Tensor:
        result: Tensor = _FrozenProduct.apply(rows, self.weight, self.bias)  # type: ignore[no-untyped-call]
        return result


class _CpuLinearGelu(_CpuLinear):
    """Activates each tile of the product while it is in the cache, unless a backward needs it."""

    def forward(self, rows: Tensor) -> Tensor:
        if rows.requires_grad or not _suits_onednn(self.weight, len(self.weight)):
            return nn.functional.gelu(super().forward(rows), approximate="tanh")
        result: Tensor = torch.ops.mkldnn._linear_pointwise(
            rows.to(self.weight.dtype).contiguous(), self.weight, self.bias, "gelu", [], "tanh"
        )
        return result


class _RoundedHead(_CpuLinear):
    """Most of a logit is the same for every token, or for every input, and bf16 would spend its
    few digits on that. So both parts are computed in fp32, and only the rest is rounded.
    """

    def __init__(self, head: _CpuLinear, usual_input: Tensor) -> None:
        usual_row = head.weight.mean(0)
        super().__init__((head.weight - usual_row).bfloat16(), None)
        self._usual_row = usual_row
        self._usual_input, self._usual_logits = usual_input, head(usual_input[None])[0]

    def forward(self, rows: Tensor) -> Tensor:
        rest = rows - self._usual_input
        logits: Tensor = super().forward(rest) + self._usual_logits
        return logits.add_(rest @ self._usual_row[:, None])


class _FrozenProduct(torch.autograd.Function):
    """`product` in the weight's type, with a gradient for its input alone."""

    @staticmethod
    def forward(context: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.weight = weight
        return product(rows.to(weight.dtype).contiguous(), weight, bias).to(rows.dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        gradient, weight = gradients[0], context.weight
        if weight.dtype == torch.float16:
            return (gradient.float() @ weight.float()).half(), None, None
        return (gradient.to(weight.dtype) @ weight).to(gradient.dtype), None, None
