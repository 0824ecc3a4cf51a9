"""What a search may ask of the engine, and what it gets back.

Tokens and the numbers that a search decides by are NumPy arrays. Vectors are tensors, and stay on
the model's device.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Literal, Protocol, TypeAlias, TypeVar

import numpy as np

from pipeline.core.records import Floats, Prompt, Tokens
from pipeline.goals.problem import Problem

if TYPE_CHECKING:  # Checking a study's settings must not wait for torch.
    from torch import Tensor

GRADIENT_PASSES = 3

# `whitened` is the cosine once the embeddings have no mean and equal variance in each direction.
# `pinv` ranks by the weights of the least mixture of embeddings that gives the vector.
Metric: TypeAlias = Literal["dot", "l2", "cosine", "whitened", "pinv"]
Loss: TypeAlias = Literal["cross_entropy", "margin"]

T = TypeVar("T")
Steps: TypeAlias = Generator[Any, Any, T]  # yields requests, and is sent a `Reply` to each


@dataclass(frozen=True, eq=False)
class Objective:
    """What a search lowers: a mean over the target's positions, and a term for the prompt."""

    loss: Loss = "cross_entropy"
    fluency: float = 0.0  # the weight of the prompt's own mean cross-entropy
    # [target length, vocabulary] probabilities. The KL divergence from them stands in for `loss`.
    reference: Tensor | None = None
    margin_weight: float = 0.0  # how much of the goal's margin is taken off the loss
    norm_scale: float = 1.0  # what a gradient is multiplied by at each norm layer that it passes

    @property
    def key(self) -> Hashable:
        """Equal for objectives that can be measured on the same forward."""
        return self.loss, self.fluency, id(self.reference)


CROSS_ENTROPY = Objective()


@dataclass(slots=True)
class Score:
    """How near does each of these prompts come? Answered with `Scores`."""

    problem: Problem
    prompts: Tokens  # [candidates, k]
    objective: Objective = CROSS_ENTROPY
    screening: bool = False  # whether a cheaper precision will do


class Table(Hashable, Protocol):
    """What a gradient needs of an `AttentionTable`."""

    def compress(self, gradient: Tensor, positions: Tokens) -> Tensor: ...


@dataclass(slots=True)
class Gradient:
    """The objective's gradient at this prompt's embeddings. Answered with a `GradientResult`."""

    problem: Problem
    prompt: Prompt | Tensor
    objective: Objective = CROSS_ENTROPY
    spelling: Tokens | None = None  # the tokens that a soft prompt is taken for, for its fluency
    screening: bool = False  # whether a cheaper precision will do
    table: Table | None = None  # in whose coordinates it is wanted instead


@dataclass(slots=True)
class Predict:
    """What does the model expect at each position? Answered with a `Prediction`."""

    problem: Problem
    prompt: Prompt | Tensor


@dataclass(slots=True)
class Compute:
    """Tensor work beside the model, such as an embedding look-up or an optimiser's step.

    The answer is `function(*rows, **settings)`. The function must treat each row alone, as it is
    called once for all requests with the same settings, on their rows stacked.
    """

    function: Callable[..., Any]  # gives a tensor or a tuple of them, with a row for each row
    rows: tuple[Any, ...]  # arrays or tensors, all of one length
    settings: Mapping[str, Hashable] = field(default_factory=dict)
    to_host: bool = False  # whether to answer with arrays


@dataclass(slots=True)
class Parallel:
    """Runs generators side by side. Answered with the list of what they return, and no `Reply`."""

    searches: Sequence[Steps[Any]]
    # The tokens that each will ask for in a round. With them, each starts once there is room.
    loads: Sequence[int] | None = None


class NextRound:
    """Lets the round go on, so that what is asked next shares a batch. Answered with nothing."""


@dataclass(slots=True)
class Scores:
    loss: Floats  # [candidates], the objective; infinite where the output was not a number
    margin: Floats  # [candidates], beyond the least that the goal asks for
    top_token: Tokens  # [candidates], the model's first choice after the state
    lead: Floats  # [candidates], of that choice's logit over the second's

    @classmethod
    def joined(cls, parts: Sequence[Scores]) -> Scores:
        return cls(*(np.concatenate([getattr(p, f.name) for p in parts]) for f in fields(cls)))


@dataclass(slots=True)
class GradientResult:
    loss: float
    margin: float
    gradient: Tensor  # [k, width], or [k, the table's columns]
    finite: bool  # whether all of the gradient is
    wrong: float = 1.0  # how many of the target's tokens the model would not say


@dataclass(slots=True)
class Prediction:
    """Probabilities of every token."""

    prompt: Tensor  # [k, vocabulary]; no rows in an encoder-decoder model
    target: Tensor  # [target length, vocabulary]


@dataclass(slots=True)
class Reply:
    """An answer, and the asker's share of what it cost."""

    answer: Any
    passes: float
    tokens: float  # by which the scheduler shares out the seconds
    seconds: float = 0.0


def reads_prompt(problem: Problem, objective: Objective) -> bool:
    """Whether the prompt's own likelihood counts. An encoder-decoder model gives it none."""
    return bool(objective.fluency or problem.goal.max_perplexity) and not problem.decoder_prefix


def unchanged(rows: Tensor) -> Tensor:
    """For a `Compute` that only moves its rows to or from the device."""
    return rows


def is_tokens(prompt: Prompt | Tensor) -> bool:
    return len(prompt.shape) == 1
