"""What a search may ask of the engine, and what it gets back."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

from pipeline.records import Floats, Problem, Prompt, Tokens

GRADIENT_PASSES = 3

# `centred` is the cosine about the mean embedding, which most tokens share a large part of.
Metric: TypeAlias = Literal["dot", "centred"]


@dataclass(frozen=True)
class Score:
    """How near does each of these prompts come? Answered with `Scores`."""

    problem: Problem
    prompts: Tokens  # [candidates, k]


@dataclass(frozen=True)
class Gradient:
    """The loss's gradient at this prompt's embeddings. Answered with a `Slope`."""

    problem: Problem
    prompt: Prompt


@dataclass(frozen=True)
class Nearest:
    """The allowed tokens most like each vector, best first. Answered with [vectors, top] ids."""

    vectors: Floats  # [vectors, width]
    top: int
    metric: Metric


@dataclass(frozen=True)
class Scores:
    loss: Floats  # [candidates]; infinite where the model's output was not a number
    margin: Floats  # [candidates]
    said: Tokens  # [candidates], the model's first choice after the state

    def take(self, rows: Tokens) -> "Scores":
        return Scores(self.loss[rows], self.margin[rows], self.said[rows])


@dataclass(frozen=True)
class Slope:
    loss: float
    margin: float
    gradient: Floats  # [k, width]


@dataclass(frozen=True)
class Reply:
    """An answer, and the asker's share of what it cost."""

    answer: Any
    passes: float
    seconds: float


Request: TypeAlias = Score | Gradient | Nearest

T = TypeVar("T")
Steps: TypeAlias = Generator[Request, Reply, T]
