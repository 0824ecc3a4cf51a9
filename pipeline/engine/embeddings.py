"""The model's input embeddings, as a space to look tokens up in."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.kernels import product
from pipeline.engine.padded import upload
from pipeline.engine.requests import Metric, Nearest
from pipeline.models.causal import CausalModel
from pipeline.records import Floats, Tokens

_ROWS_AT_ONCE = 128


class Embeddings:
    def __init__(self, model: CausalModel) -> None:
        self._module = model.network.get_input_embeddings()
        self._matrix: Tensor = self._module.weight.detach()  # [vocabulary, width]
        self._allowed = model.vocabulary.allowed
        banned = np.ones(len(self._matrix), bool)
        banned[self._allowed] = False
        self._banned = upload(banned, model.device)

    @torch.no_grad()
    def of(self, ids: Tokens) -> Floats:
        """[tokens, width], as the first block receives them."""
        vectors: Tensor = self._module(upload(ids, self._matrix.device))
        return vectors.float().cpu().numpy()

    @cached_property
    def largest_norm(self) -> float:
        return float(self._norms.max())

    @cached_property
    def spread(self) -> float:
        """The root mean square of an embedding's entries."""
        return float(np.sqrt(np.mean(self._norms**2) / self._matrix.shape[1]))

    @torch.no_grad()
    def nearest(self, requests: Sequence[Nearest], metric: Metric) -> list[Tokens]:
        top = min(max(request.top for request in requests), len(self._allowed))
        vectors = upload(np.concatenate([r.vectors for r in requests]), self._matrix.device)
        ranked = [
            self._likeness(part, metric).topk(top)[1] for part in vectors.split(_ROWS_AT_ONCE)
        ]
        ends = np.cumsum([len(request.vectors) for request in requests])
        parts = np.split(torch.cat(ranked).cpu().numpy(), ends[:-1])
        return [part[:, : request.top] for part, request in zip(parts, requests, strict=True)]

    def _likeness(self, vectors: Tensor, metric: Metric) -> Tensor:  # -> [vectors, vocabulary]
        if metric == "centred":
            vectors = vectors / self._scale - self._mean
        # Unit vectors keep the products inside the range of fp16.
        vectors = torch.nn.functional.normalize(vectors, eps=1e-30)
        likeness = product(vectors.to(self._matrix.dtype), self._matrix).float()
        if metric == "centred":
            likeness = (likeness - vectors @ self._mean[:, None]) / self._centred_norms
        return likeness.masked_fill_(self._banned, -torch.inf)

    @cached_property
    def _norms(self) -> Floats:
        parts = np.array_split(self._allowed, len(self._allowed) // 4096 + 1)
        return np.concatenate([np.linalg.norm(self.of(part), axis=1) for part in parts])

    @cached_property
    def _scale(self) -> float:
        """What the module multiplies its matrix by. Gemma's is not 1."""
        sample = self._allowed[:256]
        return float(np.linalg.norm(self.of(sample))) / float(self._matrix[sample].float().norm())

    @cached_property
    def _mean(self) -> Tensor:
        sums = [part.float().sum(0) for part in self._matrix.split(4096)]
        return torch.stack(sums).sum(0) / len(self._matrix)

    @cached_property
    def _centred_norms(self) -> Tensor:
        norms = [(part.float() - self._mean).norm(dim=1) for part in self._matrix.split(4096)]
        return torch.cat(norms).clamp(min=1e-12)
