"""The boundary between the caller's torch settings and our work."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from transformers.utils.import_utils import is_kernels_available

# RWKV, bitsandbytes and some quantisers fetch a kernel through these, whatever the loader is told.
_KERNEL_FETCHERS = ("transformers.integrations.hub_kernels.get_kernel_hub", "kernels.get_kernel")


@contextmanager
def standard_modes() -> Iterator[None]:
    """Runs its block, or a function that it decorates, as a fresh process would, and with no
    code from the hub. It then restores the caller's settings.
    """
    with ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))  # This turns gradients on, too.
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda", "mps", "xpu")):
            stack.enter_context(torch.autocast(device, enabled=False))
        if torch.get_default_device().type != "cpu":  # An override slows every operation.
            stack.enter_context(torch.device("cpu"))
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        _keep_all_bits(stack)
        _need_no_compiler(stack)
        for fetcher in _KERNEL_FETCHERS if is_kernels_available() else ():
            stack.enter_context(patch(fetcher, _refuse_kernel))
        yield


def _keep_all_bits(stack: ExitStack) -> None:
    """Turns off TF32 and the like. Torch has an old and a new switch, which must agree."""
    backends: Any = torch.backends
    for switch in (backends.cuda.matmul, backends.mkldnn.matmul, backends.mkldnn.conv):
        stack.callback(_restore, switch, switch.fp32_precision)
        switch.fp32_precision = "ieee"
    stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
    torch.set_float32_matmul_precision("highest")
    products = backends.cuda.matmul
    stack.callback(setattr, products, "allow_fp16_accumulation", products.allow_fp16_accumulation)
    products.allow_fp16_accumulation = False


def _need_no_compiler(stack: ExitStack) -> None:
    """From 2.13 on, torch compiles some CUDA kernels on first use, and fails without gcc."""
    native: Any = getattr(torch.backends, "python_native", None)
    for language in (getattr(native, name) for name in getattr(native, "all_dsls", ())):
        if language.enabled:
            stack.enter_context(language.disabled())


def _restore(switch: Any, precision: str) -> None:
    switch.fp32_precision = "none"  # It then follows `torch.backends.fp32_precision` again.
    if switch.fp32_precision != precision:
        switch.fp32_precision = precision


def _refuse_kernel(name: str, *_: Any, **__: Any) -> None:
    raise ImportError(f"it needs {name} from the hub, and only stock layers are run")
