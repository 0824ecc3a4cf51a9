"""What the engine is set beside: a large matrix product, and GCG as it is usually written."""

from collections.abc import Callable
from functools import partial
from time import perf_counter

import torch

from pipeline.engine.requests import GRADIENT_PASSES
from pipeline.models.model import Model

_K, _STATE, _TOP = 6, 16, 256
_SIZES = (1024, 2048, 4096, 8192, 16384)  # of square matrices
_LONG_ENOUGH = 0.05  # seconds for one product, after which a slow device is spared larger ones


def matmul_rate(gpu: bool) -> float:
    """Operations a second, in fp16 on a GPU and fp32 on a CPU."""
    for size in _SIZES:
        square = torch.randn(size, size, device="cuda").half() if gpu else torch.randn(size, size)
        product = partial(torch.mm, square, square)
        if _seconds(product, 1) > _LONG_ENOUGH:
            break
    return 2 * size**3 / _seconds(product, 20 if size == _SIZES[-1] else 2)


def stock_gcg_rate(model: Model) -> float:
    """Passes a second, on one pair at a time: a gradient, then the published 512 candidates."""
    network, device = model.network, model.device
    width = 512 if device.type == "cuda" else 32
    table = network.get_input_embeddings().weight
    ids = torch.randint(len(table), (_K + _STATE,), device=device)

    def losses(**inputs: torch.Tensor) -> torch.Tensor:
        logits: torch.Tensor = network(**inputs, use_cache=False).logits[:, -1]
        return -logits.float().log_softmax(1)[:, 0]

    def step() -> None:
        vectors = table[ids][None].requires_grad_()
        gradient = torch.autograd.grad(losses(inputs_embeds=vectors)[0], vectors)[0][0, :_K]
        options = (-gradient @ table.T).topk(_TOP).indices
        positions, ranks = (torch.randint(most, (width,), device=device) for most in (_K, _TOP))
        candidates = ids.repeat(width, 1)
        candidates[torch.arange(width, device=device), positions] = options[positions, ranks]
        with torch.no_grad():
            ids.copy_(candidates[int(losses(input_ids=candidates).argmin())])

    return (width + GRADIENT_PASSES) / _seconds(step, 10 if device.type == "cuda" else 2)


def _seconds(work: Callable[[], object], times: int) -> float:
    """Of one call, after one to warm up."""
    for timed in (1, times):
        started = perf_counter()
        for _ in range(timed):
            work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
    return (perf_counter() - started) / times
