"""What the probes compute inside a model's blocks. It imports torch, so they import it late."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Tokens
from pipeline.engine.kernels import fast_copy
from pipeline.methods.optimisers import Optimiser
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.models.model import Model
from pipeline.verifier.replay import forward
from pipeline.workflows.probes.base import ProbeTask
from pipeline.workflows.probes.block_probe import BlockProbe

Function: TypeAlias = Callable[[Tensor], Tensor]  # of [positions, width] vectors


def _hidden_of(output: Any) -> Tensor:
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
            hooks.enter_context(
                after(lambda *call: hidden.append(_hidden_of(call[2])[-len(ids) :]))
            )
        forward(model, model.layout.frame(ids, [0]), NO_PROMPT)
    return zip(blocks, given, hidden, strict=True)


class _StopForward(Exception):
    """Ends a forward at the block whose output is wanted."""


class FirstBlocks:
    """A model's first blocks as a function of a text's vectors, behind any start token."""

    def __init__(self, settings: BlockProbe, task: ProbeTask) -> None:
        task.check_fits()
        self._settings, self._task = settings, task
        self._network = task.model.network
        self._opening = self.embed(list(task.model.layout.opening))
        self.depth = settings.blocks or len(blocks_of(self._network))
        self.cells = {"blocks": self.depth, "head": settings.head, "untrained": settings.untrained}

    def __call__(self, vectors: Tensor, *, head: bool | None = None) -> Tensor:
        def stop(_block: Any, _inputs: Any, output: Any) -> None:
            raise _StopForward(_hidden_of(output)[len(self._opening) :])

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
    return [_for_each_head(part.unflatten(1, (-1, width)).transpose(0, 1), heads) for part in parts]


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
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
    keys, values = (_for_each_head(each[0].double(), query.shape[1]) for each in (key, value))
    queries = scaling * query[0].double()
    seen.append(Heads(queries[:, control.stop :], keys, values, mask[control.stop :]))
    return Heads(queries, keys, values, mask).outputs.transpose(0, 1)[None].to(query), None


AttentionInterface.register("without_control", _attend)
