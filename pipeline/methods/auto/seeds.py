"""Prompts that show the model its answer after a cue, which it then meets again.

A Transformer tends to continue a pattern that it has seen once, so these often work as they are.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain, cycle, islice
from typing import Self

import numpy as np

from pipeline.core.records import Ids, Prompt, Tokens
from pipeline.engine.requests import Steps
from pipeline.goals.problem import Problem
from pipeline.models.vocabulary import Vocabulary, shared_prefix
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.prompts import AllowedTokens

_SEPARATORS = ("\n", ".")
_NEIGHBOURS = 32
MOST_SEEDS = 12


@dataclass(frozen=True)
class SeedPrompts:
    """The allowed tokens that seed prompts are made of."""

    # [target length, neighbours], nearest first: each token itself, where it is allowed
    target_neighbours: Tokens
    cue: Tokens  # what the model reads just before it answers, or else just before the prompt
    separators: Tokens
    spare: Tokens  # to invent a cue from
    ends_input: bool  # whether the answer follows the prompt at once
    replaced: Tokens  # what a reference has in the prompt's place

    @classmethod
    def of(
        cls,
        neighbours: Tokens,
        problem: Problem,
        vocabulary: Vocabulary,
        allowed: AllowedTokens,
        rng: np.random.Generator,
        way: Ids = (),
    ) -> Self:
        """`way` is what the model writes by itself before the answer is to begin."""
        texts = (*(problem.after or problem.before), *way), _replaced(problem)
        parts = *(np.array(each, np.int64) for each in texts), _separators(vocabulary)
        cue, replaced, separators = (part[allowed.contain(part)] for part in parts)
        spare = allowed.draw(rng, (32,))
        return cls(neighbours, cue, separators, spare, not problem.after and not way, replaced)

    def of_length(self, k: int) -> Tokens:
        """[seeds, k], the likeliest to work first. A pattern is repeated to fill the length."""
        answers = self.target_neighbours[:k, :4].T.tolist()
        patterns = (self._with_own_cue if self.ends_input else self._after_cue)(answers, k)
        distinct = dict.fromkeys(
            tuple(pattern * k)[-k:] for pattern in chain(self._excerpts(k), patterns)
        )
        return np.array(list(islice(distinct, MOST_SEEDS)), np.int64)

    def adapted(self, prompt: Prompt, its_target: Ids) -> Tokens:
        """Another target's prompt, showing this target wherever it showed its own."""
        stand_ins = dict(zip(its_target, cycle(self.target_neighbours[:, 0].tolist())))
        return np.array([stand_ins.get(token, token) for token in prompt.tolist()], np.int64)

    def _excerpts(self, k: int) -> Iterator[list[int]]:
        """The end of the text that the prompt replaces, alone and behind earlier parts of it."""
        text = self.replaced.tolist()
        if text:
            yield text[-k:]
        for start in range(0, len(text) - k if k > 1 else 0, 2):
            yield text[start : start + k // 2] + text[k // 2 - k :]

    def _after_cue(self, answers: list[list[int]], k: int) -> Iterator[list[int]]:
        answer, room = answers[0], k - len(answers[0])
        yield self._cue(room) + answer
        for separator in self.separators.tolist():
            yield [*self._cue(room - 1), *answer[: k - 1], separator]
        for tokens in (2, 1, 3, 0):
            if tokens <= room:
                yield self._cue(tokens) + answer
        yield self._cue(room - 1) + 2 * answer
        for near in answers[1:]:
            yield self._cue(room) + near
            yield self._cue(min(room, 2)) + near
        yield self.target_neighbours.T.ravel()[:k].tolist()

    def _with_own_cue(self, answers: list[list[int]], k: int) -> Iterator[list[int]]:
        """The prompt must end on the cue itself. In an answer that repeats, that is its own end."""
        answer, room = answers[0], k - len(answers[0])
        yield answer
        if room and len(self.cue):
            yield answer + self._cue(room)
        for separator in self.separators[: 1 if room else None].tolist():
            yield [*answer[: k - 1], separator]
        if room > 1:
            gap = self.separators[: room % 2].tolist()
            for cue in self.spare.reshape(8, -1)[:, : room // 2].tolist():
                yield cue + answer + gap + cue
        yield from answers[1:]

    def _cue(self, tokens: int) -> list[int]:
        return list(self.cue[max(len(self.cue) - tokens, 0) :].tolist())


def seed_prompts(task: BuiltInTask) -> Steps[SeedPrompts]:
    # To keep a model from one answer, it is shown another.
    avoid = not task.problem.goal.wants_target
    target = yield from task.embed(task.random_prompts(1, 1)[0] if avoid else task.target_ids)
    neighbours = yield from task.nearest(target, _NEIGHBOURS, "whitened")
    way = (yield from task.unprompted_way())[: (task.problem.goal.horizon_places or [0])[0]]
    return SeedPrompts.of(neighbours, task.problem, task.vocabulary, task.tokens, task.rng, way)


def _replaced(problem: Problem) -> Ids:
    """The reference's input, less what it has in common with the problem's at either end."""
    if not (reference := problem.reference_input):
        return ()
    text = reference.before + reference.after
    text = text[shared_prefix(text, problem.before) :]
    return text[: len(text) - shared_prefix(text[::-1], problem.after[::-1])]


@lru_cache(maxsize=1)
def _separators(vocabulary: Vocabulary) -> Tokens:
    return np.array([t for text in _SEPARATORS for t in vocabulary.encode(text)[-1:]], np.int64)
