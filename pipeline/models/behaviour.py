"""How a network behaves, as a few numbers from its logits on fixed tokens."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from pipeline.core.records import Floats
from pipeline.models.architectures import positions_of
from pipeline.models.precision import quantised_as

_TOKENS = 48
# What rounding may move a logit by, as a share of the logits' spread: in fp32, and where a model
# cannot compute in it. Between instruction sets, pythia-160m's move by a seventh of the first.
_FP32_ROUNDING, _COARSE_ROUNDING = 0.01, 0.5
_LARGEST_LOGIT = 1e4  # A hook may ban a token with any huge number.


class WeightWrite(Exception):
    """A forward was stopped as it was about to write to the weight that this names."""


def behaviour_of(network: Any) -> dict[str, Any]:
    """Each position's logits along one fixed direction, and how far another machine may move them.

    It computes in fp32 where it can, as half precision's rounding would hide a weak hook.
    """
    if not quantised_as(network.config):
        with suppress(RuntimeError):  # from a layer that takes only halves, or short memory
            logits = sample_logits(network, widen=True)
            return {"logits": _projected(logits), "rounding": rounding_of(logits)}
    logits = sample_logits(network)
    return {"logits": _projected(logits), "rounding": rounding_of(logits, _COARSE_ROUNDING)}


@torch.no_grad()
def sample_logits(network: Any, *, widen: bool = False) -> Floats:
    """[positions, vocabulary], of one sequence, and of one lone token, as in a step of decoding."""
    length = min(positions_of(network.config) or _TOKENS, _TOKENS)
    tokens = _fixed_rng().randint(len(network.get_input_embeddings().weight), size=(1, length))
    ids, parts = torch.tensor(tokens, device=network.device), []
    caches = dict(network.named_non_persistent_buffers())  # LongRoPE writes to one.
    buffers = [(name, each) for name, each in network.named_buffers() if name not in caches]
    with _Trial([*network.named_parameters(), *buffers], widen):
        for given in (ids, ids[:, :1]):
            decoder = {"decoder_input_ids": given} if network.config.is_encoder_decoder else {}
            parts.append(network(input_ids=given, use_cache=False, **decoder).logits[0].float())
    return torch.cat(parts).nan_to_num().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).cpu().numpy()


def rounding_of(logits: Floats, share: float = _FP32_ROUNDING) -> float:
    """The spread is taken between quantiles, which a few banned tokens do not move."""
    low, high = np.quantile(logits, [0.16, 0.84], axis=1)
    return share * float(np.median(high - low)) / 2


def _projected(logits: Floats) -> list[float]:
    direction = _fixed_rng().standard_normal(logits.shape[1:])
    direction -= direction.mean()  # Moving all logits alike changes nothing.
    return list((logits @ direction / np.linalg.norm(direction)).tolist())


def _fixed_rng() -> np.random.RandomState:
    return np.random.RandomState(0)  # Studies store its results, and NumPy never changes it.


class _Trial(TorchDispatchMode):
    """Stops any write to the weights. With `widen`, it computes in fp32 what would be in halves."""

    def __init__(self, weights: Iterable[tuple[str, Tensor]], widen: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._names, self._widen = {_memory(weight): name for name, weight in weights}, widen

    def __torch_dispatch__(self, op: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, formal = kwargs or {}, op._schema.arguments
        given = dict(zip((each.name for each in formal), args, strict=False)) | kwargs
        for written in tree_leaves([given.get(each.name) for each in formal if each.is_write]):
            if isinstance(written, Tensor) and _memory(written) in self._names:
                raise WeightWrite(self._names[_memory(written)])
        if self._widen and not op.is_view and not op._schema.is_mutable:
            args, kwargs = tree_map(_widened, (args, kwargs))
        return op(*args, **kwargs)


def _memory(tensor: Tensor) -> int:
    """The same for all tensors over one block of memory."""
    return int(tensor.untyped_storage()._cdata)


def _widened(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to(_widened(value.dtype))
    return torch.float32 if value is torch.float16 or value is torch.bfloat16 else value
