"""Steps down a gradient. Each vector is treated alone, so many searches can share one call."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.engine.embeddings import Embeddings

OptimiserName: TypeAlias = Literal["adam", "normalised", "plain"]

# A default step moves a vector by this share of a typical embedding's length.
_STRIDE = 0.35
_HISTORY, _FADING, _DAMPING = 128, 0.995, 0.02  # of the gradients that `full_matrix_step` keeps


@dataclass(frozen=True)
class Optimiser:
    name: OptimiserName
    rate: float  # what each entry moves by; under `normalised`, each whole vector

    @classmethod
    def scaled_to(
        cls,
        embeddings: Embeddings,
        name: OptimiserName,
        rate: float | None,
        stride: float = _STRIDE,
    ) -> Optimiser:
        """With no `rate`, one that suits these embeddings."""
        unit = embeddings.typical_norm if name == "normalised" else embeddings.spread
        return cls(name, rate or stride * unit)

    def __call__(self, vectors: Tensor, gradient: Tensor, *memory: Tensor) -> tuple[Tensor, ...]:
        """The moved vectors, followed by the `memory` for the next step. The first has none."""
        if self.name == "plain":
            return (vectors - self.rate * gradient,)
        if self.name == "normalised":
            return (vectors - self.rate * unit_rows(gradient),)
        mean, square, steps = memory or (0.0, 0.0, gradient.new_zeros(len(gradient), 1))
        mean, square = 0.9 * mean + 0.1 * gradient, 0.999 * square + 0.001 * gradient**2
        steps = steps + 1
        size = (square / (1 - 0.999**steps)).sqrt() + 1e-12
        return vectors - self.rate * mean / (1 - 0.9**steps) / size, mean, square, steps


def full_matrix_step(
    vectors: Tensor, gradient: Tensor, *memory: Tensor, rate: float
) -> tuple[Tensor, ...]:
    """Like `Optimiser`, by GGT (Agarwal et al., arXiv 1806.02958), with steps of a fixed length.

    Adam damps the entries in which recent gradients were large. This damps the directions, which
    lets it follow a narrow valley that lies along no axis.
    """
    import torch

    unit = unit_rows(gradient)
    mean, history = memory or (0.0, unit.new_zeros(len(unit), _HISTORY, unit.shape[1]))
    mean = 0.9 * mean + 0.1 * unit
    history = torch.cat([unit[:, None], _FADING * history[:, :-1]], dim=1)
    squares, axes = torch.linalg.eigh(history @ history.mT)
    sizes = (squares[..., None] + _DAMPING).sqrt()
    along = axes.mT @ (history @ mean[..., None]) / (sizes * (sizes + _DAMPING**0.5))
    direction = unit_rows(mean - (history.mT @ (axes @ along))[..., 0])
    return vectors - rate * unit.shape[1] ** 0.5 * direction, mean, history


def unit_rows(vectors: Tensor) -> Tensor:
    unit: Tensor = vectors / vectors.norm(dim=-1, keepdim=True).clamp(min=1e-30)
    return unit
