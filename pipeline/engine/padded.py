"""The forwards that fit any model: a padded batch, with logits only where they are read."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from pipeline.core.records import Tokens
from pipeline.engine.kernels import quantised_layers
from pipeline.engine.sequences import Batch
from pipeline.models.device import attention_for_any_shape, upload

# From a batch, and any vectors for its slots, to [reads, vocabulary] logits.
Forward: TypeAlias = Callable[[Batch, Tensor | None], Tensor]


class PaddedForward:
    def __init__(self, network: Any) -> None:
        self.network = network
        self._quantised = quantised_layers(network)

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        mask = upload(np.ones_like(batch.ids), self.network.device)
        slots, reads = np.flatnonzero(batch.slots), np.flatnonzero(batch.read)
        with ExitStack() as hooks:
            # Falcon adds to such a layer's output in place, which its backward cannot follow.
            for layer in self._quantised if torch.is_grad_enabled() else ():
                hooks.enter_context(layer.register_forward_hook(lambda *call: call[2].clone()))
            return logits_at(self.network, batch.ids, slots, vectors, reads, attention_mask=mask)


class EncoderDecoderForward:
    def __init__(self, network: Any) -> None:
        self.network = network

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        encoded = batch.filled.sum(1, keepdims=True) - batch.decoded[:, None]  # [rows, 1]
        given = np.arange(encoded.max()) < encoded
        written = np.arange(batch.decoded.max()) < batch.decoded[:, None]
        columns = np.where(written, encoded + np.arange(written.shape[1]), encoded)
        # Transformers would wait for the device to see whether a 2-D mask hides anything.
        dtype, hidden = self.network.dtype, upload(~given[:, None, None], self.network.device)
        return logits_at(
            self.network,
            np.where(given, batch.ids[:, : given.shape[1]], 0),
            np.flatnonzero(batch.slots[:, : given.shape[1]]),
            vectors,
            np.flatnonzero(np.take_along_axis(batch.read, columns, 1) & written),
            attention_mask=hidden.to(dtype) * torch.finfo(dtype).min,
            decoder_input_ids=upload(
                np.take_along_axis(batch.ids, columns, 1), self.network.device
            ),
        )


def logits_at(
    network: Any, ids: Tokens, slots: Tokens, vectors: Tensor | None, reads: Tokens, **inputs: Any
) -> Tensor:
    """The network's own forward, with any `vectors` at `slots`, and its head shown only `reads`.

    Hooks keep what a model does around its embeddings and its head, such as Gemma's scaling and
    soft cap, and the further inputs that Gemma 3n makes from the ids.
    """
    tokens, wanted = upload(ids, network.device), upload(reads, network.device)
    narrowed, positions = False, inputs.get("decoder_input_ids", tokens).shape

    def narrow(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal narrowed
        narrowed = arguments[0].shape[:-1] == positions
        return (
            (arguments[0].flatten(0, 1).index_select(0, wanted)[None],) if narrowed else arguments
        )

    def substitute(_module: Any, _arguments: Any, embedded: Tensor) -> Tensor:
        assert vectors is not None
        substituting.remove()  # A decoder may call the same module again.
        places, rows = upload(slots, network.device), vectors.to(embedded.dtype)
        return embedded.flatten(0, -2).index_copy(0, places, rows).view_as(embedded)

    head = network.get_output_embeddings() or torch.nn.Identity()
    reader = network.get_encoder() if network.config.is_encoder_decoder else network
    with attention_for_any_shape(short=True), ExitStack() as hooks:
        hooks.enter_context(head.register_forward_pre_hook(narrow))
        if vectors is not None:
            substituting = reader.get_input_embeddings().register_forward_hook(substitute)
            hooks.enter_context(substituting)
        logits: Tensor = network(input_ids=tokens, **inputs, use_cache=False).logits.flatten(0, 1)
    return logits if narrowed else logits[wanted]
