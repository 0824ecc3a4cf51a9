"""What every search method is: frozen settings, and a generator that searches for one pair."""

from __future__ import annotations

import inspect
import math
import sys
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

from pipeline.core.digests import code_digest, own_classes
from pipeline.core.errors import InputError
from pipeline.core.records import Ids, Pair, PromptKind, Ranking
from pipeline.core.settings import Settings
from pipeline.engine.requests import CROSS_ENTROPY, GRADIENT_PASSES, Objective, Steps
from pipeline.goals.goal import Goal
from pipeline.goals.problem import SAY
from pipeline.search.account import spare_for
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import AllowedTokens
from pipeline.search.task import Task
from pipeline.store.due import Depth

if TYPE_CHECKING:
    from pipeline.engine.attention_table import AttentionTable
    from pipeline.models.source import ModelInfo
    from pipeline.models.vocabulary import Vocabulary
    from pipeline.runtime.runtime import Runtime

# A lone check costs a GPU about 130 passes, so about 100 may go into widening a narrow success,
# which makes it needless. `python -m benchmarks.lone_checks` counts what that saves.
WIDENING_STEPS, WIDENING_CANDIDATES = 3, 32
WIDENING_PASSES = WIDENING_STEPS * (WIDENING_CANDIDATES + GRADIENT_PASSES)


class Method(Settings):
    """The base of every method. A subclass's annotated fields are its settings."""

    task_type: ClassVar[type[Task]] = Task
    prompt_kind: ClassVar[PromptKind] = "tokens"
    default_budget: ClassVar[int | None] = 2000  # None for a method that ends by itself
    # Whether its tokens stand for a soft prompt. Another pair's lucky candidate then cannot count.
    projects: ClassVar[bool] = False
    # Whether its scores and gradients may be in a cheaper precision than the one that is verified.
    screens: ClassVar[bool] = False
    # Whether tokens that a success does not need are then deleted, and a narrow one is widened.
    prunes: ClassVar[bool] = True
    # Rises when the same settings search in another way. Each shard records it.
    version: ClassVar[int] = 1
    # About what share of its budget a search takes. It decides how often a shard is saved.
    usual_share: ClassVar[float] = 1.0

    @abstractmethod
    def search(self, task: Any) -> Steps[None]:
        """Looks for prompts. It is given a `Task`, for a pair that needs a prompt."""

    def objective(self) -> Objective:
        return CROSS_ENTROPY

    def step_width(self) -> int:
        """About how many passes a step takes. It decides how many pairs are searched at once."""
        return 8

    def check(self, model: ModelInfo) -> None:
        """Raises `InputError` if these settings cannot work on this model."""

    def most_passes(self, tokens: int, lengths: Sequence[int]) -> int | None:
        """The most that one pair's search takes with no budget, if it ends by itself.

        `tokens` is how many a prompt may choose from. Raises `InputError` to refuse the study.
        """
        return None

    def shared_passes(self, tokens: int, lengths: Sequence[int]) -> int:
        """Those of its `most_passes` that are paid once for all targets of a state."""
        return 0


class BuiltIn(Method):
    task_type: ClassVar[type[Task]] = BuiltInTask


@dataclass(frozen=True)
class Search:
    """A method with all that shapes its results, apart from the model and the pairs."""

    name: str
    label: str
    method: Method
    depth: Depth
    goal: Goal = SAY
    seed: int = 0
    echo: bool = True
    overlap: bool = True
    typed_only: bool = False
    trace: bool = False
    has_own_budget: bool = False  # rather than its method's default
    ranking: Ranking | Literal["auto"] | None = None  # of a method that has the choice

    @property
    def closing_replays(self) -> int:
        """Closing may replay one prompt for each length, and then some as text."""
        lengths = len(self.depth.lengths)
        return lengths + (lengths if self.typed_only else 1)

    @property
    def provenance(self) -> dict[str, str]:
        code = code_digest(dict.fromkeys(map(inspect.getmodule, own_classes(self.method))))
        return {"method version": str(self.method.version)} | (
            {"method code": code} if code else {}
        )

    def check(self, model: ModelInfo) -> None:
        """Refuses a method that cannot serve this model at these lengths."""
        model.check_goal(self.goal, max(self.depth.lengths, default=0))
        if self.goal.max_perplexity and self.method.prompt_kind != "tokens":
            raise InputError(
                f"max_perplexity: {self.name} finds vectors, which have no perplexity. Use a "
                "method that finds tokens, such as auto."
            )
        self.method.check(model)
        self.most_passes(model)

    def price(self, pair: Pair) -> int:
        """The most that one prompt may take, before the pair is tokenized."""
        return 2 if self.goal.horizon_places else 1 + len(pair.answers)

    def replay_passes(self, pair: Pair) -> int:
        """The most that it takes to pose a pair and confirm a prompt on it."""
        return 2 * self.price(pair) + spare_for(self.goal) + bool(self.goal.reference_column)

    def most_passes(self, model: ModelInfo, price: int = 1) -> int:
        """What one pair may cost, if a prompt takes `price` passes."""
        lengths = self.depth.lengths
        own = self.method.most_passes(len(model.vocabulary.allowed), lengths)
        replays = 2 * (self.closing_replays + len(lengths) + 1)  # each perhaps again, alone
        polishing = max(lengths, default=0) ** 2 + 1 + WIDENING_PASSES * self.method.prunes
        ending = math.inf if own is None else price * (own + replays + polishing)
        return int(min(self.depth.most_passes, ending, sys.maxsize))

    def at(self, depth: Depth | None, ranking: Ranking | None = None) -> Search:
        """With a stored arm's ranking, and its budget and lengths, which may exceed the study's."""
        return replace(self, depth=depth or self.depth, ranking=ranking or self.ranking)

    def table(self, runtime: Runtime) -> AttentionTable | None:
        """The one that it ranks by, if any."""
        return runtime.table if self.ranking == "attention" else None

    def allowed_tokens(self, vocabulary: Vocabulary, answers: Sequence[Ids]) -> AllowedTokens:
        """For a prompt that must bring about these answers."""
        if self.echo and self.overlap:
            return AllowedTokens(vocabulary.allowed)
        alike = vocabulary.echoes if self.overlap else vocabulary.overlaps
        return AllowedTokens(vocabulary.allowed, np.concatenate([*map(alike, answers)]))
