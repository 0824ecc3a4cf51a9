"""The plain values that pass between the layers."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Ids: TypeAlias = tuple[int, ...]  # tokens, where they must be hashable
Tokens: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Prompt: TypeAlias = Tokens | Floats  # [k] token ids, or [k, width] free vectors

PromptKind: TypeAlias = Literal["tokens", "embeddings"]
# Where a gradient is taken to rank tokens: at attention's values, or at the embeddings.
Ranking: TypeAlias = Literal["attention", "embeddings"]
Status: TypeAlias = Literal["reached", "not_found", "unreachable", "error"]

NO_PROMPT: Tokens = np.zeros(0, np.int64)
IN_MEMORY = "memory:"  # begins the revision of a model that was given in memory


def is_soft(prompt: Prompt) -> bool:
    return prompt.dtype.kind == "f"


@dataclass(frozen=True)
class Pair:
    """A pair as the user gave it. Each side has text, ids or both, and ids win."""

    pair_id: str
    state: str | None = None
    target: str | None = None
    state_ids: list[int] | None = None
    target_ids: list[int] | None = None
    answers: tuple[str, ...] = ()  # from the column that the goal names
    cells: tuple[tuple[str, str], ...] = ()  # the columns that the framing names, with their text

    @property
    def rough_tokens(self) -> float:
        """With no tokenizer: a token is about four characters."""
        sides = (self.state, self.state_ids), (self.target, self.target_ids)
        return sum(len(ids) if ids else len(text or "") / 4 for text, ids in sides)


@dataclass(frozen=True)
class Claim:
    """That a prompt reaches a pair. The prompt is vectors, or else ids, or else text."""

    pair: Pair
    prompt: str | None = None
    prompt_ids: list[int] | None = None
    vectors: Floats | None = None
    margin: float | None = None
    loss: float | None = None
    echo: bool | None = None
    given: Pair | None = None  # as the user gave it, where `pair` is as a model read it
    own: bool = False  # whether it is replayed under the model that found it
    # Whether the pair does, under each model and precision for which that is known.
    needs_prompt: Mapping[tuple[str, str], bool] = field(default_factory=dict, compare=False)


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """One row of the `outcomes` table: was this pair reached with at most `k` tokens?"""

    model: str
    parameters: int
    precision: str
    method: str
    pair_id: str = ""
    state: str | None = None
    state_ids: list[int] | None = None
    target: str | None = None
    target_ids: list[int] | None = None
    k: int = 0
    status: Status = "error"
    reached: bool = False
    prompt_kind: PromptKind
    prompt: str | None = None
    prompt_ids: list[int] | None = None
    prompt_tokens: list[str] | None = None
    prompt_length: int | None = None
    prompt_embeddings: list[list[float]] | None = None
    margin: float | None = None
    loss: float | None = None
    base_rank: int | None = None
    base_loss: float | None = None
    echo: bool | None = None
    reached_as_text: bool | None = None
    passes: float = 0.0
    seconds: float = 0.0
    passes_to_reach: float | None = None
    prompt_perplexity: float | None = None
    soft_reached: bool | None = None
    error: str | None = None
    goal: str | None = None
    answer: str | None = None
    base_output: str | None = None
