"""The fast forward: every distinct prefix of a batch is computed once, and no padding is.

Candidates form a prefix tree. Its nodes go through the network as one long row, which is right
for every layer that works on each position alone. Attention is the exception, so it spreads the
nodes back into their sequences and gathers the result.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Ids, Tokens
from pipeline.engine.attention import PREFIX_TREE, KeysAndValues, Tap, TreeOnDevice
from pipeline.engine.kernels import fast_copy
from pipeline.engine.padded import logits_at
from pipeline.engine.sequences import Batch
from pipeline.goals.problem import Problem
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.models.device import attention_for_any_shape, upload
from pipeline.models.in_memory import is_hooked
from pipeline.models.vocabulary import shared_prefix

KEPT_OPENING_TOKENS = 4096  # whose keys and values are kept, unless the last opening has more

SHORTEST_OPENING = 48  # tokens
# An opening's sequences go in batches of their own, which must spare this share of a batch.
_LEAST_SAVING, _MOST_OPENINGS = 1 / 16, 8


@dataclass(frozen=True)
class Tree:
    nodes: Tokens  # [rows, length], the node at each place of the batch
    places: Tokens  # [nodes], the flat index of the place where each node first stands

    @classmethod
    def of(cls, batch: Batch, *, soft: bool = False) -> "Tree":
        """Only neighbouring rows share a prefix, as rows are sorted. No vector is shared."""
        shareable = batch.filled & ~batch.slots if soft else batch.filled
        same = (batch.ids[1:] == batch.ids[:-1]) & shareable[:-1] & shareable[1:]
        fresh = batch.filled.copy()
        fresh[1:] &= ~np.logical_and.accumulate(same, axis=1)
        numbers = np.where(fresh, fresh.cumsum().reshape(fresh.shape) - 1, 0)
        nodes = np.maximum.accumulate(numbers, axis=0)
        # Padding repeats the row's own first node, so a neighbour's NaN cannot leak in.
        return cls(np.where(batch.filled, nodes, nodes[:, :1]), np.flatnonzero(fresh))


class PackedForward:
    def __init__(self, network: Any, *, bf16: bool = False) -> None:
        if is_hooked(network):
            raise ValueError("its hooks would see a whole batch as one sequence")
        self.network = fast_copy(network, bf16=bf16)
        self.network.set_attn_implementation(PREFIX_TREE)
        self._wanted = torch.empty(0)
        self._openings: dict[tuple[int, ...], KeysAndValues] = {}  # the last used comes last
        architecture = architecture_of(network)
        self._final_norm = self.network.base_model.get_submodule(architecture.final_norm)
        self._tree: TreeOnDevice | None = None
        for block in blocks_of(self.network):
            block.get_submodule(architecture.attention).tree = lambda: self._tree
        last = blocks_of(self.network)[-1]
        for name in (architecture.attention_output, *architecture.mlp):
            last.set_submodule(name, _OnlyAt(last.get_submodule(name), lambda: self._wanted))

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        return self._run(batch, Tree.of(batch, soft=vectors is not None), vectors)

    def features(self, context: Ids, tokens: Tokens) -> Tensor:
        """[tokens, features]: all that each token hands on, where it follows the context. That is
        its values in every layer, and then its input to the head.
        """
        parts = self._hand_on(Batch.after(context, tokens))
        return torch.cat([part.flatten(2) for part in parts], 2)[0, len(context) :]

    @cached_property
    def widths(self) -> list[int]:
        """Of each part of the features."""
        return [part.numel() for part in self._of_one_token]

    def nudged(self, batch: Batch, nudges: Tensor) -> Tensor:
        """The logits, with `nudges` [slots, features] added to the features of the prompts."""
        tree, (*values, final) = Tree.of(batch, soft=True), self._of_one_token
        slots = upload(tree.nodes[batch.slots], nudges.device)
        of_values, of_final = nudges[None].tensor_split([-final.numel()], 2)
        of_values = of_values.to(values[0].dtype).unflatten(2, (-1, *values[0].shape[2:]))
        by_layer = iter(of_values.unbind(2))  # each [1, slots, key heads, width]
        if batch.opening:  # It must be computed before the hook is there to see it.
            self._kept(batch.opening)
        with self._final_norm.register_forward_hook(
            lambda *call: call[2].index_add(1, slots, of_final.to(final.dtype))
        ):
            return self._run(batch, tree, tap=lambda own: own.index_add(1, slots, next(by_layer)))

    @cached_property
    def _of_one_token(self) -> list[Tensor]:
        return self._hand_on(Batch.after((), np.zeros(1, np.int64)))

    @torch.no_grad()
    def _hand_on(self, batch: Batch) -> list[Tensor]:
        """Each layer's values [1, nodes, key heads, width], and then the input to the head."""
        tree, values = Tree.of(batch), []

        def tap(own: Tensor) -> Tensor:
            values.append(own.clone())  # A view would keep the keys alive.
            return own

        ids = upload(batch.ids.ravel()[None, tree.places], self.network.device)
        inputs = self._inputs(batch, tree, tap=tap)
        with attention_for_any_shape(short=True):
            final = self.network.base_model(ids, **inputs, use_cache=False).last_hidden_state
        return [*values, final]

    @torch.no_grad()
    def _kept(self, opening: tuple[int, ...]) -> KeysAndValues:
        """Always computed by itself, so that it rounds alike whatever batch first needs it."""
        if (kept := self._openings.pop(opening, None)) is None:
            room = max(KEPT_OPENING_TOKENS - len(opening), 0)
            while sum(map(len, self._openings)) > room:
                del self._openings[next(iter(self._openings))]
            kept, batch = {}, Batch.after(opening[:-1], np.array(opening[-1:]))
            self._run(batch, Tree.of(batch), record=kept)
        self._openings[opening] = kept
        return kept

    def _run(self, batch: Batch, tree: Tree, vectors: Tensor | None = None, **watch: Any) -> Tensor:
        ids, inputs = batch.ids.ravel()[None, tree.places], self._inputs(batch, tree, **watch)
        slots, reads = tree.nodes[batch.slots], tree.nodes[batch.read]
        return logits_at(self.network, ids, slots, vectors, reads, **inputs)

    def _inputs(
        self, batch: Batch, tree: Tree, record: KeysAndValues | None = None, tap: Tap | None = None
    ) -> dict[str, Any]:
        """Readies the layers for a batch, and gives what the network takes beside its tokens."""
        opening, device = self._kept(batch.opening) if batch.opening else None, self.network.device
        self._wanted = upload(np.unique(tree.nodes[batch.read]), device)
        nodes, places = upload(tree.nodes.ravel(), device), upload(tree.places, device)
        self._tree = TreeOnDevice(nodes, places, len(batch.ids), opening, record, tap)
        positions = len(batch.opening) + tree.places[None] % batch.ids.shape[1]
        return {
            "position_ids": upload(positions, device),
            # With no mask, Transformers would wait for the device to look for padding.
            "attention_mask": upload(np.ones_like(positions), device),
        }


class _OnlyAt(torch.nn.Module):
    """A layer of the last block, skipped at the positions whose logits nobody reads."""

    def __init__(self, layer: torch.nn.Module, wanted: Callable[[], Tensor]) -> None:
        super().__init__()
        self.layer, self.wanted = layer, wanted

    def forward(self, hidden: Tensor) -> Tensor:
        part: Tensor = self.layer(hidden.index_select(-2, self.wanted()))
        whole = part.new_zeros(*hidden.shape[:-1], part.shape[-1])
        return whole.index_copy_(-2, self.wanted(), part)


def openings(problems: Sequence[Problem], passes: Sequence[int], batch_tokens: int) -> list[Ids]:
    """What to cut off each problem, given its passes: the long openings, such as a system prompt,
    that spare the most. This depends on the round alone, so results do not depend on what is kept.
    """
    alike = defaultdict(list)
    for index, problem in enumerate(problems):
        if len(problem.before) > SHORTEST_OPENING:
            alike[problem.before[:SHORTEST_OPENING]].append(index)
    found = []
    for indices in alike.values():
        # Each keeps a token, whose logits predict the first of the prompt or of the target.
        heads = [problems[index].before[:-1] for index in indices]
        opening = heads[0][: shared_prefix(min(heads), max(heads))]
        rows = sum(passes[index] * problems[index].passes for index in indices)
        found.append((rows * len(opening), opening, indices))
    chosen: dict[int, Ids] = {}
    room = KEPT_OPENING_TOKENS
    for saving, opening, indices in sorted(found, reverse=True)[:_MOST_OPENINGS]:
        if saving >= _LEAST_SAVING * batch_tokens and (len(opening) <= room or not chosen):
            chosen |= dict.fromkeys(indices, opening)
            room -= len(opening)
    return [chosen.get(index, ()) for index in range(len(problems))]
