"""The fast forward: every distinct prefix of a batch is computed once, and no padding is.

Candidates form a prefix tree. Its nodes go through the network as one long row, which is right
for every layer that works on each position alone. Attention is the exception, so it spreads the
nodes back into their sequences and gathers the result.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Ids, Tokens
from pipeline.engine.attention import PREFIX_TREE, KeysAndValues, TreeOnDevice
from pipeline.engine.kernels import fast_copy
from pipeline.engine.padded import logits_at
from pipeline.engine.sequences import Batch
from pipeline.goals.problem import Problem
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.models.device import upload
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
        last = blocks_of(self.network)[-1]
        for name in (architecture.attention_output, "mlp"):
            last.set_submodule(name, _OnlyAt(last.get_submodule(name), lambda: self._wanted))

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        return self._run(batch, vectors, self._kept(batch.opening) if batch.opening else None)

    @torch.no_grad()
    def _kept(self, opening: tuple[int, ...]) -> KeysAndValues:
        """Always computed by itself, so that it rounds alike whatever batch first needs it."""
        if (kept := self._openings.pop(opening, None)) is None:
            room = max(KEPT_OPENING_TOKENS - len(opening), 0)
            while sum(map(len, self._openings)) > room:
                del self._openings[next(iter(self._openings))]
            kept = {}
            self._run(Batch.of_one(opening), record=kept)
        self._openings[opening] = kept
        return kept

    def _run(
        self,
        batch: Batch,
        vectors: Tensor | None = None,
        opening: KeysAndValues | None = None,
        record: KeysAndValues | None = None,
    ) -> Tensor:
        tree, device = Tree.of(batch, soft=vectors is not None), self.network.device
        reads = tree.nodes[batch.read]
        self._wanted = upload(np.unique(reads), device)
        nodes, places = upload(tree.nodes.ravel(), device), upload(tree.places, device)
        return logits_at(
            self.network,
            batch.ids.ravel()[None, tree.places],
            tree.nodes[batch.slots],
            vectors,
            reads,
            position_ids=upload(
                len(batch.opening) + tree.places[None] % batch.ids.shape[1], device
            ),
            # With no mask, Transformers would wait for the device to look for padding.
            attention_mask=upload(np.ones((1, len(tree.places)), np.int64), device),
            tree=TreeOnDevice(nodes, places, len(batch.ids), opening, record),
        )


class _OnlyAt(torch.nn.Module):
    """A layer of the last block, skipped at the positions whose logits nobody reads."""

    def __init__(self, layer: torch.nn.Module, wanted: Callable[[], Tensor]) -> None:
        super().__init__()
        self.layer, self.wanted = layer, wanted

    def forward(self, hidden: Tensor) -> Tensor:
        part: Tensor = self.layer(hidden.index_select(1, self.wanted()))
        whole = part.new_zeros(1, hidden.shape[1], part.shape[2])
        return whole.index_copy_(1, self.wanted(), part)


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
