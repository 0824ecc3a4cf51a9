"""The plain values that pass between the layers."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Tokens: TypeAlias = NDArray[np.int64]
Floats: TypeAlias = NDArray[np.float32]
Prompt: TypeAlias = Tokens | Floats  # [k] token ids, or [k, width] free vectors

PromptKind: TypeAlias = Literal["tokens", "embeddings"]
Status: TypeAlias = Literal["reached", "not_found", "unreachable", "error"]
GoalKind: TypeAlias = Literal["say", "avoid", "any_of", "among"]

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


@dataclass(frozen=True)
class Goal:
    """What counts as reached: that the model would say the target, would not, would say it or any
    of the `others`, or finds it the likeliest among them.
    """

    kind: GoalKind = "say"
    others: tuple[tuple[int, ...], ...] = ()
    min_margin: float = 0.0


SAY = Goal()


@dataclass(frozen=True)
class Problem:
    """A pair as one model sees it: `before + prompt + after` should produce `target`."""

    before: tuple[int, ...]
    after: tuple[int, ...]
    target: tuple[int, ...]
    # The state's own tokens. They stand within `before` or `after`, unless a chat template changes
    # its text or the tokenizer joins that text to the template's.
    state: tuple[int, ...] = ()
    decoder_prefix: tuple[int, ...] = ()  # what an encoder-decoder model's decoder starts from
    message: str | None = None  # in a chat, the state's text as the template was given it
    goal: Goal = SAY
    # What the model reads when it would otherwise read nothing: with no state and no prompt.
    unprompted: tuple[int, ...] = ()
    cells: tuple[tuple[str, str], ...] = ()  # its pair's, to frame a typed prompt with

    @property
    def answers(self) -> tuple[tuple[int, ...], ...]:
        return self.target, *self.goal.others

    @property
    def accepted(self) -> tuple[tuple[int, ...], ...]:
        """The answers that a prompt could give away by repeating them."""
        return self.answers if self.goal.kind == "any_of" else (self.target,)

    @cached_property
    def passes(self) -> int:
        """What one prompt costs. Answers that differ only in their last token share a sequence."""
        return len({answer[:-1] for answer in self.answers})

    @property
    def margin_terms(self) -> int:
        """How many positions' logits add up to a margin, each with its own rounding."""
        return max(map(len, self.answers)) if self.goal.kind == "among" else 1

    def saying(self, answer: tuple[int, ...]) -> "Problem":
        return self if answer is self.target else replace(self, target=answer)

    def without_prompt(self) -> "Problem":
        return self if self.before or self.after else replace(self, before=self.unprompted)

    @property
    def tail(self) -> tuple[int, ...]:
        """What follows the prompt in the one forward that scores every token of the target."""
        return self.after + self.decoder_prefix + self.target[:-1]

    @property
    def decoded(self) -> int:
        """How many of the tail's last tokens go to a separate decoder."""
        return len(self.decoder_prefix) + len(self.target) - 1 if self.decoder_prefix else 0

    def length(self, k: int) -> int:
        return len(self.before) + k + len(self.tail)

    def longest(self, k: int) -> int:
        """The `length` with the longest answer."""
        return self.length(k) + max(map(len, self.answers)) - len(self.target)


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
