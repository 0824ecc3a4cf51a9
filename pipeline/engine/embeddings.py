"""The model's input embeddings, as a space to look tokens up in."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.kernels import product
from pipeline.engine.padded import upload
from pipeline.engine.requests import Metric, Nearest
from pipeline.models.model import Model
from pipeline.records import Floats, Tokens

_ROWS_AT_ONCE = 128


class Embeddings:
    def __init__(self, model: Model) -> None:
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

    @property
    def typical_norm(self) -> float:
        return self.spread * float(np.sqrt(self._matrix.shape[1]))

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

    @torch.no_grad()
    def blend(self, weights: Floats) -> Floats:
        """[rows, width]: mixtures of the embeddings, from weights of shape [rows, vocabulary]."""
        mixed = upload(weights, self._matrix.device).to(self._matrix.dtype) @ self._matrix
        return (mixed.float() * self._scale).cpu().numpy()

    @torch.no_grad()
    def products(self, vectors: Floats) -> Floats:
        """[vectors, vocabulary]: each vector's product with every embedding."""
        return (self._products(upload(vectors, self._matrix.device)) * self._scale).cpu().numpy()

    def _likeness(self, vectors: Tensor, metric: Metric) -> Tensor:  # -> [vectors, vocabulary]
        if metric == "centred":
            vectors = vectors / self._scale - self._mean
            likeness = self._products(vectors) - vectors @ self._mean[:, None]
            likeness /= self._centred_lengths
        elif metric == "l2":
            likeness = self._products(vectors / self._scale) - self._lengths**2 / 2
        elif metric == "cosine":
            likeness = self._products(vectors) / self._lengths
        elif metric == "pinv":
            likeness = self._products(vectors @ self._inverse_gram)
        else:
            likeness = self._products(vectors)
        return likeness.masked_fill_(self._banned, -torch.inf)

    def _products(self, vectors: Tensor) -> Tensor:
        # Unit vectors keep the products inside the range of fp16.
        norms = vectors.norm(dim=1, keepdim=True).clamp(min=1e-30)
        return product((vectors / norms).to(self._matrix.dtype), self._matrix).float().mul_(norms)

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
    def _lengths(self) -> Tensor:
        return self._distances_from(torch.zeros_like(self._mean))

    @cached_property
    def _centred_lengths(self) -> Tensor:
        return self._distances_from(self._mean)

    @cached_property
    def _inverse_gram(self) -> Tensor:
        """[width, width]: times the matrix's transpose, this is its pseudo-inverse."""
        gram = sum(part.double().T @ part.double() for part in self._matrix.split(4096))
        inverse: Tensor = torch.linalg.pinv(gram, hermitian=True)
        return inverse.float()

    def _distances_from(self, point: Tensor) -> Tensor:
        norms = [(part.float() - point).norm(dim=1) for part in self._matrix.split(4096)]
        return torch.cat(norms).clamp(min=1e-12)
