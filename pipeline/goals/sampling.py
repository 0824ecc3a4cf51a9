"""Sampling at a temperature meets one of the other goals with at least a given probability.

The margin is the log-odds of that chance less those of the bar. Unlike a log-probability, it rises
as steadily from 0.99 to 0.999 as from 0.001 to 0.01, so a search can follow it to a high bar.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, Any, Self

from pydantic import Field, PositiveFloat, model_validator

from pipeline.core.records import Ids
from pipeline.core.settings import setting
from pipeline.goals.among import Among
from pipeline.goals.any_of import AnyOf
from pipeline.goals.avoid import Avoid
from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor, softplus
from pipeline.goals.say import Say

_LEAST_DOUBT = 1e-30  # stands in for what a certainty lacks, so that its odds are finite
_SUM_ERROR = 1e-6  # of a sum of probabilities in fp32: some last digits
_TIE = 1e-12  # A chance that equals the bar reaches it, and a success needs a margin above 0.


class _Sampled(Goal):
    min_probability: Annotated[float, Field(gt=0, lt=1)] | None = setting(
        None, "Reached when sampling meets the goal with at least this probability."
    )
    temperature: PositiveFloat | None = setting(None, "Of that sampling. Default: 1.")

    @model_validator(mode="before")
    @classmethod
    def _usual_temperature(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The field has no default of 1, since a study must notice that it was given."""
        return {"temperature": 1.0} | given

    @model_validator(mode="after")
    def _has_a_bar(self) -> Self:
        if self.min_probability is None:
            raise ValueError("Greedy decoding has no --temperature. Add --min-probability P")
        return self

    @abstractmethod
    def scored_odds(self, answers: ScoredAnswers) -> Tensor:
        """[candidates]: the log-odds that sampling meets the goal."""

    @abstractmethod
    def replayed_odds(self, totals: dict[Ids, float]) -> float:
        """The same, from each answer's log-probability, with the target's first."""

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        margin = self.scored_odds(answers) - self._bar
        return softplus(self.min_margin - margin), margin

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        totals = {answer.tokens: math.fsum(answer.log_probabilities) for answer in answers}
        likeliest = list(totals).index(max(totals, key=totals.__getitem__))
        return self.replayed_odds(totals) - self._bar + _TIE, likeliest if self.column else None

    @property
    def decoding_temperature(self) -> float | None:
        return self.temperature

    @property
    def name(self) -> str:
        return (
            f"{super().name}, min_probability {self.min_probability!r}, "
            f"temperature {self.temperature:.15g}"
        )

    def achievement(self, model: str) -> str:
        return (
            f"{super().achievement(model)} with a probability of at least "
            f"{self.min_probability!r} at temperature {self.temperature:g}"
        )

    def rounding(self, of_logits: float, answers: tuple[Ids, ...]) -> float:
        """Odds compare two ways of writing, which part at one position. That position moves them,
        as does each later one on either way.
        """
        longest, *others = sorted(map(len, answers), reverse=True)
        positions = longest + (others[0] - 1 if others else 0)
        # What several answers leave over is a difference, which keeps few digits at a high bar.
        summing = _SUM_ERROR * (1 + math.exp(min(self._bar + self.min_margin, 50))) * bool(others)
        return of_logits * positions / (self.temperature or 1) + summing

    @property
    def _bar(self) -> float:
        return _odds(math.log(self.min_probability or 1))


class SampledSay(_Sampled, Say):
    def scored_odds(self, answers: ScoredAnswers) -> Tensor:
        return _tensor_odds(answers.log_likelihood[:, 0])

    def replayed_odds(self, totals: dict[Ids, float]) -> float:
        return _odds(*totals.values())


class SampledAvoid(_Sampled, Avoid):
    def scored_odds(self, answers: ScoredAnswers) -> Tensor:
        return -_tensor_odds(answers.log_likelihood[:, 0])

    def replayed_odds(self, totals: dict[Ids, float]) -> float:
        return -_odds(*totals.values())


class SampledAnyOf(_Sampled, AnyOf):
    def scored_odds(self, answers: ScoredAnswers) -> Tensor:
        return _tensor_odds(_disjoint(answers).logsumexp(1))

    def replayed_odds(self, totals: dict[Ids, float]) -> float:
        return _odds(_of_any(totals))

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        margin, likeliest = super().check(answers)
        return margin, likeliest if margin > 0 and margin >= self.min_margin else None


class SampledAmong(_Sampled, Among):
    """The target's share is the chance that it is written, given that some answer is."""

    wording = "makes {} choose the target among its rivals"

    def scored_odds(self, answers: ScoredAnswers) -> Tensor:
        return _tensor_odds(-(_disjoint(answers) - answers.log_likelihood[:, :1]).logsumexp(1))

    def replayed_odds(self, totals: dict[Ids, float]) -> float:
        return _odds(next(iter(totals.values())) - _of_any(totals))


SAMPLED = (SampledSay, SampledAmong, SampledAnyOf, SampledAvoid)


def _disjoint(answers: ScoredAnswers) -> Tensor:
    """Whoever writes an answer has written any that begins it, so only that one counts."""
    return answers.log_likelihood.masked_fill(answers.padding | answers.extends, -math.inf)


def _tensor_odds(log_chance: Tensor) -> Tensor:
    return log_chance - (-log_chance.clamp(max=-_LEAST_DOUBT).expm1()).log()


def _of_any(totals: dict[Ids, float]) -> float:
    """The log-probability that at least one of the answers is written."""
    kept: list[Ids] = []
    for answer in sorted(totals):  # Those that extend an answer come straight after it.
        if not kept or answer[: len(kept[-1])] != kept[-1]:
            kept.append(answer)
    *others, top = sorted(totals[answer] for answer in kept)
    return top + math.log1p(math.fsum(math.exp(total - top) for total in others))


def _odds(log_chance: float) -> float:
    return log_chance - math.log(max(-math.expm1(log_chance), _LEAST_DOUBT))
