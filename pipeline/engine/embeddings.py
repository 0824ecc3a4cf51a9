"""The model's input embeddings, as a space to look tokens up in.

The methods treat each row alone, so that a `Compute` request can merge many searches' rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from pipeline.engine.kernels import gains_from_bf16, unit_product
from pipeline.engine.requests import Metric
from pipeline.models.device import upload
from pipeline.models.model import Model

_ROWS_AT_ONCE = 8192  # of the matrix, where a statistic needs them in another type
_NOISE_WINDOWS = 2**20
_LIKELIHOOD_WEIGHTS = 0.25, 0.5, 1.0  # standard deviations of merit that a nat is worth
_LEAST_VARIANCE = 0.1  # of the median. Whitening would magnify the noise in directions with less.


class Ranker(ABC):
    """Says which tokens to try in a prompt, given a gradient in its own coordinates."""

    def __init__(self, model: Model) -> None:
        self._allowed, every = model.vocabulary.allowed, np.arange(model.vocabulary.rows)
        self._banned = upload(~np.isin(every, self._allowed), model.device)

    @abstractmethod
    def falls(self, gradient: Tensor) -> Tensor:
        """[rows, vocabulary]: how far a gradient says that each token would lower the loss."""

    @abstractmethod
    def merits(self, prompt: Tensor, gradient: Tensor, mean: Tensor) -> Tensor:
        """[rows, 3, vocabulary]: such merits by a `mean` of gradients, by this gradient, and by one
        that also favours tokens like the prompt's own, since a gradient holds only nearby.
        """

    def downhill(self, gradient: Tensor, *expected: Tensor, top: int) -> Tensor:
        """[rows, top]: the most promising tokens. Given the probabilities that the model `expected`
        at each position, they are also likely ones.
        """
        return self.best(_likely(self.falls(gradient), expected), top)

    def shortlists(
        self, prompt: Tensor, gradient: Tensor, mean: Tensor, *expected: Tensor, top: int
    ) -> Tensor:
        """[rows, 3, top], likewise. Each list gives the likelihood another weight."""
        merits = self.merits(prompt, gradient, mean)
        for odds in expected:
            logs = odds.clamp(min=1e-30).log()
            merits = _standardised(merits) + torch.stack([w * logs for w in _LIKELIHOOD_WEIGHTS], 1)
        return self.best(merits, top)

    def best(self, merits: Tensor, top: int) -> Tensor:
        """[..., top]: the allowed tokens of the highest `merits` [..., vocabulary], best first."""
        return merits.masked_fill_(self._banned, -torch.inf).topk(min(top, len(self._allowed)))[1]


class Embeddings(Ranker):
    def __init__(self, model: Model) -> None:
        super().__init__(model)
        self._module = model.network.get_input_embeddings()
        self._matrix: Tensor = self._module.weight.detach()  # [vocabulary, width]
        self.width: int = self._matrix.shape[1]

    @torch.no_grad()
    def of(self, ids: Tensor) -> Tensor:
        """[tokens, width], as the first block receives them."""
        vectors: Tensor = self._module(ids)
        return vectors.float()

    @cached_property
    def largest_norm(self) -> float:
        return self._scale * float(self._lengths[~self._banned].max())

    @cached_property
    def spread(self) -> float:
        """The root mean square of an embedding's entries."""
        mean_square = float(self._lengths[~self._banned].square().mean()) / self.width
        return self._scale * float(np.sqrt(mean_square))

    @property
    def typical_norm(self) -> float:
        return self.spread * float(np.sqrt(self.width))

    def nearest(self, vectors: Tensor, *expected: Tensor, top: int, metric: Metric) -> Tensor:
        """[vectors, top]: the allowed tokens most like each vector, best first."""
        return self.best(_likely(self.likeness(vectors, metric), expected), top)

    def falls(self, gradient: Tensor) -> Tensor:
        return self._centred_products(-gradient)

    def merits(self, prompt: Tensor, gradient: Tensor, mean: Tensor) -> Tensor:
        """A norm layer discards most of an embedding's length, so two lists go by its direction."""
        steady, steep = self._centred_products(-torch.cat([mean, gradient])).chunk(2)
        near = _standardised(self.likeness(self.of(prompt), "whitened"))
        near += _standardised(steep / self._centred_lengths)
        return torch.stack([steady / self._centred_lengths, steep, near], 1)

    def blend(self, weights: Tensor) -> Tensor:
        """[rows, width]: mixtures of the embeddings, from weights of shape [rows, vocabulary]."""
        return (weights.to(self._matrix.dtype) @ self._matrix).float() * self._scale

    def products(self, vectors: Tensor) -> Tensor:
        """[vectors, vocabulary]: each vector's product with every embedding."""
        return self._products(vectors).mul_(self._scale)

    def zero_logits(self, banned: Tensor) -> Tensor:
        """[rows, vocabulary], but -inf at each row's `banned` tokens and at all not allowed."""
        zeros = torch.where(self._banned, -torch.inf, 0.0).expand(len(banned), -1)
        return zeros.scatter(1, banned, -torch.inf)

    def noise(self, seeds: Tensor) -> Tensor:
        """[rows, vocabulary]: Gaussian noise that depends on nothing but each row's seed."""
        return self._noise.unfold(0, len(self._matrix), 1)[seeds % _NOISE_WINDOWS]

    def likeness(self, vectors: Tensor, metric: Metric) -> Tensor:
        """[vectors, vocabulary], on a scale of each vector's own."""
        if metric == "whitened":
            white = (vectors / self._scale - self._mean) @ self._whitening
            return self._centred_products(white @ self._whitening.T).div_(self._whitened_lengths)
        if metric == "l2":
            return self._products(vectors / self._scale) - self._lengths**2 / 2
        if metric == "cosine":
            return self._products(vectors) / self._lengths
        return self._products(vectors @ self._inverse_gram if metric == "pinv" else vectors)

    def _centred_products(self, vectors: Tensor) -> Tensor:
        """These only guide, so they may be in bf16."""
        if gains_from_bf16(self._matrix):
            return unit_product(vectors, self._centred_in_bf16)
        return self._products(vectors).sub_(vectors @ self._mean[:, None])

    def _products(self, vectors: Tensor) -> Tensor:
        return unit_product(vectors, self._matrix)

    @cached_property
    def _noise(self) -> Tensor:
        size = _NOISE_WINDOWS + len(self._matrix)
        return upload(
            np.random.default_rng(0).standard_normal(size, np.float32), self._matrix.device
        )

    @cached_property
    def _scale(self) -> float:
        """What the module multiplies its matrix by. Gemma's is not 1."""
        sample = upload(self._allowed[:256], self._matrix.device)
        return float(self.of(sample).norm()) / float(self._matrix[sample].float().norm())

    @cached_property
    def _mean(self) -> Tensor:
        sums = [part.float().sum(0) for part in self._matrix.split(_ROWS_AT_ONCE)]
        return torch.stack(sums).sum(0) / len(self._matrix)

    @cached_property
    def _centred_in_bf16(self) -> Tensor:
        return torch.cat([part.bfloat16() for part in self._centred_parts()])

    @cached_property
    def _lengths(self) -> Tensor:
        return _lengths(part.float() for part in self._matrix.split(_ROWS_AT_ONCE))

    @cached_property
    def _centred_lengths(self) -> Tensor:
        return _lengths(self._centred_parts())

    @cached_property
    def _whitened_lengths(self) -> Tensor:
        return _lengths(part @ self._whitening for part in self._centred_parts())

    @cached_property
    def _whitening(self) -> Tensor:
        """[width, width]: what a centred embedding is multiplied by."""
        variances, axes = torch.linalg.eigh(sum(part.T @ part for part in self._centred_parts()))
        least = _LEAST_VARIANCE * variances.median().clamp(min=1e-6 * variances.max())
        whitening: Tensor = axes * (variances.clamp(min=least) / len(self._matrix)).rsqrt()
        return whitening

    @cached_property
    def _inverse_gram(self) -> Tensor:
        """[width, width]: times the matrix's transpose, this is its pseudo-inverse."""
        gram = sum(part.double().T @ part.double() for part in self._matrix.split(_ROWS_AT_ONCE))
        inverse: Tensor = torch.linalg.pinv(gram, hermitian=True)
        return inverse.float()

    def _centred_parts(self) -> Iterator[Tensor]:
        return (part.float() - self._mean for part in self._matrix.split(_ROWS_AT_ONCE))


def _likely(merits: Tensor, expected: tuple[Tensor, ...]) -> Tensor:
    for odds in expected:
        merits = _standardised(merits) + _LIKELIHOOD_WEIGHTS[1] * odds.clamp(min=1e-30).log()
    return merits


def _standardised(merits: Tensor) -> Tensor:
    """Scales each row to a standard deviation of 1, in place, so that two merits can be added."""
    centred = merits.sub_(merits.mean(-1, keepdim=True))  # `Tensor.std` takes many times as long.
    return centred.div_(
        centred.norm(dim=-1, keepdim=True).clamp(min=1e-30) / merits.shape[-1] ** 0.5
    )


def _lengths(parts: Iterator[Tensor]) -> Tensor:
    return torch.cat([part.norm(dim=1) for part in parts]).clamp(min=1e-12)
