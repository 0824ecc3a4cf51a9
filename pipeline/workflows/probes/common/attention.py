"""A block's queries, keys and values, head by head."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from pipeline.engine.kernels import fast_copy
from pipeline.models.architectures import architecture_of


@dataclass(frozen=True)
class Heads:
    """One block's heads on the state, with no control."""

    queries: Tensor  # [heads, rows, width], already scaled
    keys: Tensor  # [heads, visible rows, width]
    values: Tensor
    mask: Tensor  # [rows, visible rows], true where a row sees another

    @property
    def scores(self) -> Tensor:
        return (self.queries @ self.keys.mT).masked_fill(~self.mask, -torch.inf)

    @property
    def outputs(self) -> Tensor:  # [heads, rows, width]
        return self.scores.softmax(2) @ self.values


def project(network: Any, block: Any, rows: Tensor) -> list[Tensor]:
    """Queries, keys and values, each [heads, rows, head width], before any rotation."""
    architecture, heads = architecture_of(network), network.config.num_attention_heads
    parts = [block.get_submodule(name)(rows) for name in architecture.projections]
    if architecture.fused == "by_kind":
        parts = parts[0].chunk(3, dim=1)
    elif architecture.fused == "by_head":
        parts = [part.flatten(1) for part in parts[0].unflatten(1, (heads, 3, -1)).unbind(2)]
    width = parts[0].shape[1] // heads
    return [for_each_head(part.unflatten(1, (-1, width)).transpose(0, 1), heads) for part in parts]


def for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Keys or values [groups, ...] that several heads may share, as [heads, ...]."""
    return shared.repeat_interleave(heads // len(shared), dim=0)


def value_outputs(network: Any, block: Any, given: Tensor) -> Tensor:
    """What a position's values add to the stream of one that attends to it alone."""
    values = project(network, block, given)[2].transpose(0, 1).flatten(1)
    output = block.get_submodule(architecture_of(network).attention_output)
    written: Tensor = output(values) - output(torch.zeros_like(values[:1]))
    return written


def heads_on(network: Any, opening: tuple[int, ...], k: int, state: list[int]) -> list[Heads]:
    """Each block's, with the state where a prompt would push it and the prompt's rows hidden."""
    copy, seen = fast_copy(network), []  # type: ignore[var-annotated]
    copy.set_attn_implementation("without_control")
    ids = torch.tensor([[*opening, *[0] * k, *state]], device=network.device)
    control = slice(len(opening), len(opening) + k)
    copy.base_model(ids, use_cache=False, control=control, seen=seen)
    return seen


def _attend(
    _module: Any,
    query: Tensor,  # [1, heads, positions, width], after any rotation
    key: Tensor,
    value: Tensor,
    _mask: Any = None,
    *,
    scaling: float,
    control: slice,
    seen: list[Heads],
    **_: Any,
) -> tuple[Tensor, None]:
    mask = query.new_ones(query.shape[2], query.shape[2], dtype=torch.bool).tril()
    mask[control.stop :, control] = False
    keys, values = (for_each_head(each[0].double(), query.shape[1]) for each in (key, value))
    queries = scaling * query[0].double()
    seen.append(Heads(queries[:, control.stop :], keys, values, mask[control.stop :]))
    return Heads(queries, keys, values, mask).outputs.transpose(0, 1)[None].to(query), None


AttentionInterface.register("without_control", _attend)
