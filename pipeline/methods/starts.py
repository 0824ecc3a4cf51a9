"""Methods that search each length afresh, and the prompt that they set out from."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator
from itertools import count
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
from pydantic import PositiveInt, model_validator

from pipeline.core.errors import InputError
from pipeline.core.records import Tokens
from pipeline.core.settings import Text
from pipeline.engine.requests import Steps
from pipeline.methods.guided import Guided
from pipeline.search.built_in_task import BuiltInTask

if TYPE_CHECKING:
    from torch import Tensor

    from pipeline.models.source import ModelInfo


class FromStart(Guided):
    start: Literal["random", "repeat", "text", "sentinels"] = "random"
    text: Text | None = None  # for `text`; for `repeat`, its last token, by default a full stop
    steps: PositiveInt | None = None  # the most at one length

    def search(self, task: BuiltInTask) -> Steps[None]:
        """Tests a given text as it stands. Then the lengths split the budget, shortest first."""
        if self.start == "text" and not any(map(task.spent_earlier, task.lengths)):
            whole = np.array(task.vocabulary.encode(self.text or ""))
            if len(whole) <= task.lengths[-1]:
                yield from self.test_start(task, whole)
        for k in task.lengths:
            if not task.reached(k) and (share := task.share(k)) > 0:
                yield from self.search_length(task, k, task.spent + share)

    @abstractmethod
    def search_length(self, task: BuiltInTask, k: int, stop: float) -> Steps[None]:
        """Searches among prompts of `k` tokens, until `task.spent` would pass `stop`."""

    def test_start(self, task: BuiltInTask, tokens: Tokens) -> Steps[None]:
        if task.allows(tokens).all():
            yield from task.score(tokens[None])

    def each_step(self, task: BuiltInTask, k: int, stop: float, passes: int) -> Iterator[int]:
        """Counts steps, while the length is not reached and has so many passes left."""
        for step in range(self.steps) if self.steps else count():
            if task.reached(k) or task.spent + passes > stop:
                return
            yield step

    def first_tokens(self, task: BuiltInTask, k: int) -> Steps[Tokens]:
        """The start, tested, with a random token for each one that this pair may not use."""
        if (earlier := self._earlier(task, k)) is not None:
            return earlier
        prompt: Tokens = task.random_prompts(1, k)[0]
        if self.start != "random":
            given = self._given(task, k)
            prompt = np.where(task.allows(given), given, prompt)
        yield from self.test_start(task, prompt)
        return prompt

    def first_vectors(self, task: BuiltInTask, k: int) -> Steps[Tensor]:
        if (earlier := self._earlier(task, k)) is not None:
            return (yield from task.embed(earlier))
        # The given start has had its turn, and would lead the same way again.
        if self.start == "random" or task.spent_earlier(k):
            return (yield from task.embed(task.random_prompts(1, k)[0]))
        yield from self.test_start(task, self._given(task, k))
        return (yield from task.embed(self._given(task, k)))

    def check(self, model: ModelInfo) -> None:
        super().check(model)
        name, vocabulary = model.source.name, model.vocabulary
        if self.text and not vocabulary.encode(self.text):
            raise InputError(f"text: {self.text!r} has no tokens under {name}. Give other text.")
        if self.start == "sentinels" and not vocabulary.sentinels:
            raise InputError(f"start: {name} has no sentinel tokens, as T5 has. Choose another.")

    def _earlier(self, task: BuiltInTask, k: int) -> Tokens | None:
        """Where an earlier run's search left off."""
        return task.closest(k) if task.spent_earlier(k) else None

    def _given(self, task: BuiltInTask, k: int) -> Tokens:
        if self.start == "sentinels":
            return np.resize(task.vocabulary.sentinels, k)
        tokens = task.vocabulary.encode(self.text or ".")
        return np.resize(tokens[-1:] if self.start == "repeat" else tokens, k)

    @model_validator(mode="after")
    def _text_where_it_is_used(self) -> Self:
        if self.start == "text" and self.text is None:
            raise ValueError("`start: text` needs the text. Add it, as in `text: Answer with`")
        if self.text is not None and self.start not in ("text", "repeat"):
            raise ValueError("`text` is used by `start: text` and `start: repeat`. Add one of them")
        return self


class FromTokens(FromStart):
    """A method whose start is itself a token prompt, and so is held to the study's limits."""

    def check(self, model: ModelInfo) -> None:
        super().check(model)
        if self.start == "sentinels" and not model.source.framing.special_tokens:
            raise InputError("start: sentinels are special tokens. Add --special-tokens.")
