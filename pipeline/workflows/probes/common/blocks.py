"""A model's first blocks as a function of its input vectors, and descent on their output."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Tokens
from pipeline.methods.common.optimisers import Optimiser
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.models.model import Model
from pipeline.verifier.replay import forward
from pipeline.workflows.probes.base import ProbeTask
from pipeline.workflows.probes.common.block_probe import BlockProbe

Function: TypeAlias = Callable[[Tensor], Tensor]  # of [positions, width] vectors


def hidden_of(output: Any) -> Tensor:
    """[positions, width], from what a block returns."""
    hidden: Tensor = (output[0] if isinstance(output, tuple) else output)[0]
    return hidden


def through_head(network: Any, hidden: Tensor) -> Tensor:
    norm = network.base_model.get_submodule(architecture_of(network).final_norm)
    logits: Tensor = network.get_output_embeddings()(norm(hidden))
    return logits


def activations(model: Model, ids: list[int]) -> Iterator[tuple[Any, Tensor, Tensor]]:
    """Each block, with its attention's input and its own output at the positions of `ids`."""
    given, hidden = [], []
    blocks, projection = blocks_of(model.network), architecture_of(model.network).projections[0]
    with ExitStack() as hooks:
        for block in blocks:
            before = block.get_submodule(projection).register_forward_pre_hook
            hooks.enter_context(before(lambda _, inputs: given.append(inputs[0][0, -len(ids) :])))
            after = block.register_forward_hook
            hooks.enter_context(after(lambda *call: hidden.append(hidden_of(call[2])[-len(ids) :])))
        forward(model, model.layout.frame(ids, [0]), NO_PROMPT)
    return zip(blocks, given, hidden, strict=True)


class _StopForward(Exception):
    """Ends a forward at the block whose output is wanted."""


class FirstBlocks:
    """It takes the text's vectors. Any start token stands before them, and stays as it is."""

    def __init__(self, settings: BlockProbe, task: ProbeTask) -> None:
        task.check_fits()
        self._settings, self._task = settings, task
        self._network = task.model.network
        self._opening = self.embed(list(task.model.layout.opening))
        self.depth = settings.blocks or len(blocks_of(self._network))

    def __call__(self, vectors: Tensor, *, head: bool | None = None) -> Tensor:
        def stop(_block: Any, _inputs: Any, output: Any) -> None:
            raise _StopForward(hidden_of(output)[len(self._opening) :])

        inputs = torch.cat([self._opening, vectors])[None].to(self._network.dtype)
        try:
            with blocks_of(self._network)[self.depth - 1].register_forward_hook(stop):
                self._network.base_model(inputs_embeds=inputs, use_cache=False)
        except _StopForward as stopped:
            hidden: Tensor = stopped.args[0]
        if self._settings.head if head is None else head:
            hidden = through_head(self._network, hidden)
        return hidden.to(vectors.dtype)

    def embed(self, ids: list[int]) -> Tensor:
        tokens = torch.tensor(ids, dtype=torch.long, device=self._network.device)
        vectors: Tensor = self._network.get_input_embeddings()(tokens)
        return vectors.to(torch.promote_types(vectors.dtype, torch.float32))

    def noise(self, like: Tensor) -> Tensor:
        return torch.from_numpy(self._task.rng.standard_normal(tuple(like.shape))).to(like)

    def read(self, vectors: Tensor, top: int = 1) -> Tokens:
        """[top, positions]: the vectors as tokens, the best reading first."""
        nearest = self._task.embeddings.nearest(vectors.float(), top, self._settings.projection)
        return nearest.T.cpu().numpy()

    def optimiser(self, stride: float) -> Optimiser:
        name, rate = self._settings.optimiser, self._settings.rate
        return Optimiser.scaled_to(self._task.embeddings, name, rate, stride)


def distance(ours: Tensor, theirs: Tensor, kind: str) -> Tensor:
    norm: Tensor = torch.linalg.vector_norm(ours - theirs, 1 if kind == "l1" else 2)
    return norm


def descend(
    function: Function,
    wanted: Tensor,
    vectors: Tensor,
    optimiser: Optimiser,
    steps: int,
    kind: str = "l1",
    free: slice = slice(None),
) -> Iterator[tuple[Tensor, float]]:
    """Each point with its output's distance from `wanted`: the start, then `steps` more.

    Only the `free` dimensions move, at a rate that falls evenly to a tenth.
    """
    memory: list[Tensor] = []
    for step in range(steps + 1):
        vectors = vectors.detach().requires_grad_(step < steps)
        with torch.enable_grad():
            loss = distance(function(vectors), wanted, kind)
        if not loss.isfinite():
            raise PairError("The output is not a number. Lower the rate, or use fp32.")
        yield vectors.detach(), float(loss.detach())
        if step < steps:
            gradient = torch.autograd.grad(loss, vectors)[0][:, free]
            rate = optimiser.rate * float(np.interp(step, [0, max(steps - 1, 1)], [1, 0.1]))
            vectors = vectors.detach().clone()
            vectors[:, free], *memory = replace(optimiser, rate=rate)(
                vectors[:, free], gradient, *memory
            )
