"""What every search method is: frozen settings, and a generator that searches for one pair."""

from __future__ import annotations

import logging
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar

from pydantic import NonNegativeFloat

from pipeline.core.records import PromptKind
from pipeline.core.settings import Settings
from pipeline.engine.requests import CROSS_ENTROPY, Loss, Objective, Steps
from pipeline.search.config import SearchConfig
from pipeline.search.task import Task
from pipeline.store.bookmarks import Depth

if TYPE_CHECKING:
    from pipeline.models.source import ModelInfo

log = logging.getLogger(__name__)


class Method(Settings):
    """The base of every method. A subclass's annotated fields are its settings."""

    prompt_kind: ClassVar[PromptKind] = "tokens"
    default_budget: ClassVar[int | None] = 2000  # None for a method that ends by itself
    # Whether its tokens stand for a soft prompt. Another pair's lucky candidate then cannot count.
    projects: ClassVar[bool] = False
    # Whether its candidates may be scored in a cheaper precision than the one that is verified.
    screens: ClassVar[bool] = False
    # Whether tokens that a success does not need are then deleted from it.
    prunes: ClassVar[bool] = True
    # Rises when the same settings search in another way. Each shard records it.
    version: ClassVar[int] = 1
    # About what share of its budget a search takes. It decides how often a shard is saved.
    usual_share: ClassVar[float] = 1.0

    @abstractmethod
    def search(self, task: Task) -> Steps[None]:
        """Looks for prompts, for a pair that the empty prompt does not reach."""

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


class Guided(Method):
    """A method that lowers an objective, whose terms the study may choose."""

    loss: Loss = "cross_entropy"
    fluency: NonNegativeFloat = 0.0

    def objective(self) -> Objective:
        return Objective(self.loss, self.fluency)

    def check(self, model: ModelInfo) -> None:
        if self.fluency and "fluency" in self.model_fields_set and model.config.is_encoder_decoder:
            log.warning("%s gives a prompt no likelihood: fluency is left out.", model.source.name)


@dataclass(frozen=True)
class Search:
    """A method with all that shapes its results, apart from the model and the pairs."""

    name: str
    label: str
    method: Method
    config: SearchConfig
    has_own_budget: bool = False  # rather than its method's default

    def at(self, depth: Depth | None) -> Search:
        """With a stored arm's budget and lengths, which may be more than the study's."""
        return replace(self, config=replace(self.config, **vars(depth))) if depth else self
