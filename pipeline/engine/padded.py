"""The forwards that fit any model: a padded batch, with logits only where they are read."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from pipeline.engine.batch import Batch


class PaddedForward:
    def __init__(self, network: Any) -> None:
        self.network = network

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        mask = upload(np.ones_like(batch.ids), self.network.device)
        reads = np.flatnonzero(batch.read)
        return logits_at(self.network, batch.ids, vectors, reads, attention_mask=mask)


class EncoderDecoderForward:
    def __init__(self, network: Any) -> None:
        self.network = network

    def __call__(self, batch: Batch, vectors: Tensor | None = None) -> Tensor:
        """[reads, vocabulary] logits, in the order of the batch's rows."""
        encoded = batch.filled.sum(1, keepdims=True) - batch.decoded[:, None]  # [rows, 1]
        given = np.arange(encoded.max()) < encoded
        written = np.arange(batch.decoded.max()) < batch.decoded[:, None]
        columns = np.where(written, encoded + np.arange(written.shape[1]), encoded)
        return logits_at(
            self.network,
            np.where(given, batch.ids[:, : given.shape[1]], 0),
            vectors,
            np.flatnonzero(np.take_along_axis(batch.read, columns, 1) & written),
            attention_mask=upload(given.astype(np.int64), self.network.device),
            decoder_input_ids=upload(
                np.take_along_axis(batch.ids, columns, 1), self.network.device
            ),
        )


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(array).to(device, non_blocking=True)


def logits_at(
    network: Any, ids: NDArray[Any], vectors: Tensor | None, reads: NDArray[Any], **inputs: Any
) -> Tensor:
    """The network's own forward, with its head shown only the positions in `reads`.

    A hook, unlike a direct call to the head, keeps what a model does around it, such as Gemma's
    soft cap.
    """
    tokens, wanted = upload(ids, network.device), upload(reads, network.device)
    if vectors is None:
        inputs["input_ids"] = tokens
    else:
        # The module, not its matrix: some models scale their embeddings inside it.
        embedded = network.get_input_embeddings()(tokens.clamp(min=0))
        free = vectors.to(embedded.dtype)[(-1 - tokens).clamp(min=0)]
        inputs["inputs_embeds"] = torch.where(tokens[..., None] < 0, free, embedded)

    narrowed, positions = False, inputs.get("decoder_input_ids", tokens).shape

    def narrow(_: torch.nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        nonlocal narrowed
        narrowed = arguments[0].shape[:-1] == positions
        return (arguments[0].flatten(0, 1)[None, wanted],) if narrowed else arguments

    head = network.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(narrow):
        logits: Tensor = network(**inputs, use_cache=False).logits.flatten(0, 1)
    return logits if narrowed else logits[wanted]
