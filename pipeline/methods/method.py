"""What every search method is: frozen settings, and a generator that searches for one pair."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

from pipeline.config import Settings
from pipeline.engine.requests import Steps
from pipeline.methods.task import Task
from pipeline.records import PromptKind


class Method(Settings):
    prompt_kind: ClassVar[PromptKind] = "tokens"
    default_budget: ClassVar[int | None] = 2000  # None for a method that ends by itself

    @abstractmethod
    def search(self, task: Task) -> Steps[None]:
        """Looks for prompts, for a pair that the empty prompt does not reach."""

    def most_passes(self, tokens: int, lengths: Sequence[int]) -> int | None:
        """The most that one pair's search takes with no budget, if it ends by itself.

        `tokens` is how many a prompt may choose from. Raises `InputError` to refuse the study.
        """
        return None
