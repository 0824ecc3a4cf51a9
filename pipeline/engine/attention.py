"""Attention for the packed forward, whose tokens are the nodes of a prefix tree."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor
from transformers import AttentionInterface

PREFIX_TREE = "prefix_tree"

# For each attention layer, an opening's keys and values: [key heads, tokens, width].
KeysAndValues: TypeAlias = dict[torch.nn.Module, tuple[Tensor, Tensor]]
# Is shown each layer's values [1, nodes, key heads, width] in turn, and gives those to use.
Tap: TypeAlias = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class TreeOnDevice:
    nodes: Tensor  # [rows * length], the node at each place of the batch
    places: Tensor  # [nodes], the place where each node first stands
    rows: int
    opening: KeysAndValues | None = None  # of the tokens that stand before every row
    record: KeysAndValues | None = None  # to be filled with those of these nodes
    tap: Tap | None = None


def _attend(
    module: Any,  # Its `tree()` gives the batch's, since not every model hands arguments down.
    query: Tensor,  # [1, heads, nodes, width], like key and value
    key: Tensor,
    value: Tensor,
    _mask: Tensor | None = None,
    *,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    tree: TreeOnDevice = module.tree()
    if tree.record is not None:
        tree.record[module] = key[0].contiguous(), value[0].contiguous()
    query, key, value = (each.transpose(1, 2) for each in (query, key, value))
    if tree.tap is not None:
        value = tree.tap(value)
    # To [rows, heads, length, width]. A node's heads are copied as one, which is much the quickest.
    query, key, value = (
        each.index_select(1, tree.nodes).view(tree.rows, -1, *each.shape[2:]).transpose(1, 2)
        for each in (query, key, value)
    )
    if tree.opening is None and not softcap:
        attended = _within_rows(query, key, value, scaling, sliding_window)
    else:
        opening = tree.opening[module] if tree.opening else (key[0, :, :0], value[0, :, :0])
        attended = _written_out(query, key, value, opening, scaling, sliding_window, softcap)
    by_place = attended.transpose(1, 2).reshape(1, -1, query.shape[1], query.shape[3])
    return by_place.index_select(1, tree.places), None


def _within_rows(
    query: Tensor, key: Tensor, value: Tensor, scaling: float | None, window: int | None
) -> Tensor:
    band = _visible(query, 0, window) if window and window < query.shape[2] else None
    return torch.nn.functional.scaled_dot_product_attention(
        query,
        key,
        value,
        attn_mask=band,
        is_causal=band is None,
        scale=scaling,
        enable_gqa=key.shape[1] != query.shape[1],
    )


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    opening: tuple[Tensor, Tensor],
    scaling: float | None,
    window: int | None,
    softcap: float | None,
) -> Tensor:
    """The fused kernels would need a copy of the opening in every row, and cannot cap scores."""
    exact = torch.promote_types(query.dtype, torch.float32)  # as fp16 scores may overflow

    def by_key_head(
        each: Tensor,
    ) -> Tensor:  # -> [key heads, rows, heads in a group, length, width]
        grouped: Tensor = each.to(exact).unflatten(1, (key.shape[1], -1))
        return grouped.transpose(0, 1)

    # A weight of 0 would let a later NaN into a node that rows share, so the key alone carries it.
    key, value = key + 0 * value.detach(), value.nan_to_num(0, 0, 0)
    queries = by_key_head(query).contiguous() * (scaling or query.shape[3] ** -0.5)
    earlier_keys, earlier_values = (each.to(exact) for each in opening)
    earlier = earlier_keys.shape[1]
    of_opening = (queries.flatten(1, 3) @ earlier_keys.mT).view(*queries.shape[:-1], earlier)
    scores = torch.cat([of_opening, queries @ by_key_head(key).mT], dim=-1)
    if softcap:
        scores = softcap * (scores / softcap).tanh()
    weights = scores.masked_fill_(~_visible(query, earlier, window), -torch.inf).softmax(-1)
    attended = weights[..., earlier:] @ by_key_head(value)
    attended += (weights[..., :earlier].flatten(1, 3) @ earlier_values).view_as(attended)
    return attended.transpose(0, 1).flatten(1, 2).to(query.dtype)


def _visible(query: Tensor, earlier: int, window: int | None) -> Tensor:
    """[length, earlier + length]: what each position of a row may attend to."""
    length = query.shape[2]
    causal = query.new_ones(length, earlier + length, dtype=torch.bool).tril(earlier)
    return causal.triu(earlier + 1 - window) if window else causal


AttentionInterface.register(PREFIX_TREE, _attend)
