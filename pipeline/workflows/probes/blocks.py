"""What the probes compute inside a model's blocks. It imports torch, so they import it late."""

import math
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import AttentionInterface

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Tokens
from pipeline.engine.kernels import fast_copy
from pipeline.methods.optimisers import Optimiser
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.verifier.replay import forward
from pipeline.workflows.probes.base import BlockProbe, ProbeTask


def _hidden_of(output: Any) -> Tensor:
    """[positions, width], from what a block returns."""
    hidden: Tensor = (output[0] if isinstance(output, tuple) else output)[0]
    return hidden


def _through_head(network: Any, hidden: Tensor) -> Tensor:
    norm = network.base_model.get_submodule(architecture_of(network).final_norm)
    logits: Tensor = network.get_output_embeddings()(norm(hidden))
    return logits


def layer_readings(task: ProbeTask, ids: list[int]) -> Iterator[dict[str, tuple[Tensor, Tensor]]]:
    """For each block and each view of the lens, a token and its score at each position."""
    model, network, given, outputs = task.model, task.model.network, [], []
    blocks, architecture = blocks_of(network), architecture_of(network)
    with ExitStack() as hooks:
        for block in blocks:
            before = block.get_submodule(architecture.projections[0]).register_forward_pre_hook
            hooks.enter_context(before(lambda _, inputs: given.append(inputs[0][0, -len(ids) :])))
            hooks.enter_context(block.register_forward_hook(lambda *call: outputs.append(call[2])))
        forward(model, model.layout.frame(ids, [0]), NO_PROMPT)
    for block, rows, output in zip(blocks, given, outputs, strict=True):
        logits = _through_head(network, _hidden_of(output)[-len(ids) :])
        probability, likeliest = logits.float().softmax(1).max(1)
        # What a position's values add to the stream of one that attends to it alone.
        values = project(network, block, rows)[2].transpose(0, 1).flatten(1)
        write = block.get_submodule(architecture.attention_output)
        written = (write(values) - write(torch.zeros_like(values[:1]))).float()
        nearest = task.embeddings.nearest(written, top=1, metric="cosine")[:, 0]
        cosine = torch.cosine_similarity(written, task.embeddings.of(nearest))
        yield {"residual": (likeliest, probability), "value": (nearest, cosine)}


class _StopForward(Exception):
    """Ends a forward at the block whose output is wanted."""


class FirstBlocks:
    """A model's first blocks as a function of a text's vectors, behind any start token."""

    def __init__(self, settings: BlockProbe, task: ProbeTask) -> None:
        task.check_fits()
        self._settings, self._task = settings, task
        self._network = task.model.network
        self._opening = self.embed(list(task.model.layout.opening))
        self._depth = settings.blocks or len(blocks_of(self._network))
        self.cells = {"blocks": self._depth, "head": settings.head, "untrained": settings.untrained}
        self.truth = self.embed(task.ids)
        self.wanted = self(self.truth)  # the output that a descent tries to match

    def __call__(self, vectors: Tensor, *, head: bool | None = None) -> Tensor:
        def stop(_block: Any, _inputs: Any, output: Any) -> None:
            raise _StopForward(_hidden_of(output)[len(self._opening) :])

        inputs = torch.cat([self._opening, vectors])[None].to(self._network.dtype)
        try:
            with blocks_of(self._network)[self._depth - 1].register_forward_hook(stop):
                self._network.base_model(inputs_embeds=inputs, use_cache=False)
        except _StopForward as stopped:
            hidden: Tensor = stopped.args[0]
        if self._settings.head if head is None else head:
            hidden = _through_head(self._network, hidden)
        return hidden.to(vectors.dtype)

    def embed(self, ids: list[int]) -> Tensor:
        tokens = torch.tensor(ids, dtype=torch.long, device=self._network.device)
        vectors: Tensor = self._network.get_input_embeddings()(tokens)
        return vectors.to(torch.promote_types(vectors.dtype, torch.float32))

    def noise(self, like: Tensor) -> Tensor:
        return torch.from_numpy(self._task.rng.standard_normal(tuple(like.shape))).to(like)

    def read(self, vectors: Tensor, top: int = 1) -> Tokens:
        """[top, positions]: the vectors as tokens, the best reading first."""
        nearest = self._task.embeddings.nearest(
            vectors.float(), top=top, metric=self._settings.projection
        )
        return nearest.T.cpu().numpy()

    def distance(self, ours: Tensor, theirs: Tensor) -> Tensor:
        order = 1 if self._settings.distance == "l1" else 2
        norm: Tensor = torch.linalg.vector_norm(ours - theirs, order)
        return norm

    def descend(
        self, vectors: Tensor, stride: float, steps: int, free: slice = slice(None)
    ) -> Iterator[tuple[Tensor, float]]:
        """Each point with its output's distance from the wanted one: the start, then `steps` more.

        Only the `free` dimensions move, at a rate that falls evenly to a tenth.
        """
        settings, embeddings = self._settings, self._task.embeddings
        optimiser = Optimiser.scaled_to(embeddings, settings.optimiser, settings.rate, stride)
        memory: list[Tensor] = []
        for step in range(steps + 1):
            vectors = vectors.detach().requires_grad_(step < steps)
            with torch.enable_grad():
                loss = self.distance(self(vectors), self.wanted)
            if not loss.isfinite():
                raise PairError("The output is not a number. Lower the rate, or use fp32.")
            yield vectors.detach(), float(loss.detach())
            if step < steps:
                gradient = torch.autograd.grad(loss, vectors)[0][:, free]
                rate = optimiser.rate * float(np.interp(step, [0, max(steps - 1, 1)], [1, 0.1]))
                update, vectors = replace(optimiser, rate=rate), vectors.detach().clone()
                vectors[:, free], *memory = update(vectors[:, free], gradient, *memory)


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
    architecture, config = architecture_of(network), network.config.get_text_config()
    heads = config.num_attention_heads
    width = getattr(config, "head_dim", None) or config.hidden_size // heads
    layers = map(block.get_submodule, architecture.projections)
    parts = [layer(rows).unflatten(1, (-1, width)) for layer in layers]
    if architecture.fused:
        key_heads = (parts[0].shape[1] - heads) // 2
        groups = key_heads if architecture.fused == "by_head" else 1
        sizes = [count // groups for count in (heads, key_heads, key_heads)]
        parts = [part.flatten(1, 2) for part in parts[0].unflatten(1, (groups, -1)).split(sizes, 2)]
    return [_for_each_head(part.transpose(0, 1), heads) for part in parts]


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    """Keys or values [groups, ...] that several heads may share, as [heads, ...]."""
    return shared.repeat_interleave(heads // len(shared), dim=0)


def control_limits(network: Any, block: Any, longest_row: float | None) -> list[Tensor]:
    """[heads] each: the longest key and the longest value that a control row can have."""
    norm = block.get_submodule(architecture_of(network).attention_norm)
    gain, shift = norm.weight, getattr(norm, "bias", None)
    # An affine layer is known from what it makes of nothing and of each unit vector.
    units = torch.cat([torch.zeros_like(gain[None]), torch.eye(len(gain)).to(gain)])
    limits = []
    for images in project(network, block, units)[1:]:
        bias = images[:, 0].double()
        weight = images[:, 1:].double() - bias[:, None]  # [heads, width, head width]
        if longest_row is None:  # The norm gives gain * z + shift, with |z| <= sqrt(width).
            bias = bias if shift is None else bias + shift.double() @ weight
            weight = gain.double()[:, None] * weight
        stretch = torch.linalg.matrix_norm(weight, 2)
        limits.append(stretch * (longest_row or math.sqrt(len(gain))) + bias.norm(dim=1))
    return limits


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
