"""The answer comes after some text of the model's own, under greedy decoding.

A *place* is how many tokens the model has written. The verifier lets it write, and `read` decides.
The engine cannot write, so it is given a *way*: one prompt's continuation, held fixed as if it were
the target. One pass then scores every place, and shows whether a candidate keeps to that way.
"""

import math
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np
from pydantic import BeforeValidator

from pipeline.core.records import Ids
from pipeline.core.settings import setting
from pipeline.goals.any_of import AnyOf
from pipeline.goals.avoid import Avoid
from pipeline.goals.goal import Goal, ScoredAnswers, Tensor, softplus
from pipeline.goals.say import Say

_LONGEST = 1024
_KEPT_LEAD = 0.5  # logits. A token of the way that leads by less adds the shortfall to the loss.
_ROUNDING = 4  # A padded batch that writes may round so many times as far as one that reads.


class Written(NamedTuple):
    """What the model wrote, with a number for each of its steps."""

    tokens: Ids  # It was left to write on past an end token.
    runners_up: Ids
    leads: Sequence[float]  # of each token over its runner-up
    margins: Mapping[int, Sequence[float]]  # of each token of the answers, over all others
    ends: frozenset[int]

    @property
    def attempt(self) -> Ids:
        """Up to its first end token."""
        ending = (n for n, token in enumerate(self.tokens, 1) if token in self.ends)
        return self.tokens[: next(ending, None)]


class Occurrence(NamedTuple):
    """How far an answer was written at a place."""

    is_whole: bool
    matched: int  # tokens
    margin: float  # the least of theirs, and of the token that came next if it is not whole
    place: int
    answer: Ids


def _as_range(given: Any) -> str | None:
    """As `3` or `3-8`. A horizon of 0 is no horizon."""
    if isinstance(given, list | tuple | range) and len(given):
        given = f"{given[0]}-{given[-1]}"
    ends = re.fullmatch(r"\s*(\d{1,9})\s*(?:[-\N{EN DASH}]\s*(\d{1,9})\s*)?", str(given or 0))
    if not ends or not int(ends[1]) <= int(ends[2] or ends[1]) <= _LONGEST:
        raise ValueError(f"Write a number of tokens as 3, or a range as 3-8, of at most {_LONGEST}")
    first, last = int(ends[1]), int(ends[2] or ends[1])
    return (f"{first}-{last}" if first < last else str(last)) if last else None


class Horizon(Goal):
    needs_target = False
    reads_logits = True

    horizon: Annotated[str | None, BeforeValidator(_as_range)] = setting(
        None, "The target first begins after N, or A-B, tokens of the model's own."
    )

    def read(self, written: Written, answers: Sequence[Ids]) -> tuple[float, Occurrence | None]:
        """The margin, and the occurrence that it is of. An attempt that ends early has none."""
        every = self._occurrences(written, answers)
        if whole := [each for each in every if each.is_whole]:
            first = min(whole, key=lambda each: (each.place, -each.margin))
            return first.margin if first.place in self.places else -first.margin, first
        return self._nearest(written, every)

    def way(self, written: Written, answers: Sequence[Ids]) -> Ids:
        """The continuation to hold, with a runner-up for any token that would end the attempt.

        A longer answer is scored only where it stands, so it goes where it came nearest.
        """
        way: list[int] = []
        for token, runner_up in zip(written.tokens, written.runners_up, strict=True):
            begun = {len(way) + 1 - len(a) for a in answers if (*way, token)[-len(a) :] == a}
            is_early = min(begun, default=math.inf) < self.places[0]
            way.append(runner_up if is_early or token in written.ends else token)
        within = [each for each in self._occurrences(written, answers) if each.place in self.places]
        best = max(
            within,
            key=lambda each: (each.is_whole, -each.place * each.is_whole, *each[1:3]),
            default=None,
        )
        place, answer = (best.place, best.answer) if best else (self.places[0], answers[0])
        return (*way[:place], *answer) if len(answer) > 1 else tuple(way[: self.places.stop])

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        way, sought = answers.problem.target, answers.problem.sought
        spots = [
            (place, answer)
            for place in self.places
            for answer in sought
            if place + len(answer) <= len(way) and way[place:][: len(answer) - 1] == answer[:-1]
        ]
        loss, margin = _at(answers, [*spots, *((n, (t,)) for n, t in enumerate(way))])
        kept, places = (
            margin[:, len(spots) :],
            answers.upload(np.array([place for place, _ in spots])),
        )
        # What comes before each place: the shortfalls of the way's tokens, and their least margin.
        shortfalls = (_KEPT_LEAD - kept).relu()
        straying = (shortfalls.cumsum(1) - shortfalls)[:, places]
        least = kept.cummin(1).values.roll(1, 1)
        least[:, 0] = math.inf
        loss, margin, least = loss[:, : len(spots)], margin[:, : len(spots)], least[:, places]
        return -(-loss - straying).logsumexp(1), margin.where(
            least > 0, margin.minimum(least)
        ).amax(1)

    def rounding(self, of_logits: float, answers: tuple[Ids, ...]) -> float:
        return _ROUNDING * of_logits

    @property
    def horizon_places(self) -> range:
        return self.places

    @property
    def places(self) -> range:
        first, _, last = str(self.horizon).partition("-")
        return range(int(first), int(last or first) + 1)

    @property
    def first_choice_suffices(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return f"{super().name}, horizon {self.horizon}"

    def in_words(self, model: str) -> str:
        tokens = str(self.horizon).replace("-", " to ")
        return f"{super().in_words(model)} after {tokens} tokens of its own"

    def _occurrences(self, written: Written, answers: Sequence[Ids]) -> list[Occurrence]:
        attempt, found = written.attempt, []
        for place in range(min(self.places.stop, len(attempt))):
            for answer in answers:
                matched = 0
                while matched < len(answer) and attempt[place + matched] == answer[matched]:
                    matched += 1
                margins = (
                    written.margins[t][n] for n, t in enumerate(answer[: matched + 1], place)
                )
                found.append(
                    Occurrence(matched == len(answer), matched, min(margins), place, answer)
                )
        return found

    def _nearest(
        self, written: Written, every: list[Occurrence]
    ) -> tuple[float, Occurrence | None]:
        if within := [each for each in every if each.place in self.places]:
            best = max(within, key=lambda each: each.margin)
            return best.margin, best
        return -written.leads[len(written.attempt) - 1], None


class SayLater(Horizon, Say):
    pass


class AnyOfLater(Horizon, AnyOf):
    pass


class AvoidLater(Horizon, Avoid):
    """The target begins at none of the places. It may begin at others."""

    def read(self, written: Written, answers: Sequence[Ids]) -> tuple[float, Occurrence | None]:
        margin, nearest = self._nearest(written, self._occurrences(written, answers))
        return -margin, nearest

    def way(self, written: Written, answers: Sequence[Ids]) -> Ids:
        return written.attempt

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        """At each place, the target counts as far as its first token that is off the way."""
        way, (target,), spots = answers.problem.target, answers.problem.sought, []
        for place in range(self.places[0], min(self.places.stop, len(way))):
            off = (
                n
                for n, both in enumerate(zip(target, way[place:], strict=False), 1)
                if len(set(both)) > 1
            )
            spots.append((place, target[: next(off, None)]))
        if not spots:  # The attempt ends before the first place, and should go on doing so.
            margin = _at(answers, [(0, way)])[1][:, 0]
            return softplus(-margin), margin
        leads = _at(answers, spots)[1]
        return softplus(leads.logsumexp(1) + self.min_margin), -leads.amax(1)


AT_A_HORIZON = (SayLater, AnyOfLater, AvoidLater)


def _at(answers: ScoredAnswers, spots: Sequence[tuple[int, Ids]]) -> tuple[Tensor, Tensor]:
    """[candidates, spots] each: the cross-entropy and least margin of an answer at its place."""
    logits, sizes = answers.target_logits, np.array([[len(answer)] for _, answer in spots])
    # Each answer is padded with its last token, which then has no weight.
    columns = np.arange(sizes.max())
    offsets, weights = (
        np.minimum(columns, sizes - 1),
        ((columns < sizes) / sizes).astype(np.float32),
    )
    rows = [
        (place + own, np.array(answer)[own])
        for (place, answer), own in zip(spots, offsets, strict=True)
    ]
    steps, tokens = answers.upload(np.stack(rows, 1))
    own, (best, second) = logits[:, steps, tokens], logits.topk(2).values[:, steps].unbind(-1)
    losses = (logits.logsumexp(2)[:, steps] - own) * answers.upload(weights)
    return losses.sum(2), (own - second.where(own == best, best)).amin(2)
