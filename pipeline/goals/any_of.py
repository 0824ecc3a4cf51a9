"""Greedy decoding writes the target, or another answer that the pair lists."""

from collections.abc import Sequence

from pipeline.core.records import Ids
from pipeline.core.settings import Text, setting
from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor


class AnyOf(Goal):
    kind = "any_of"
    wording = "steers {} to the target or another accepted answer"
    adds_tokens = False

    any_of: Text | None = setting(None, "Any answer listed here counts, as the target does.")

    @property
    def column(self) -> str | None:
        return self.any_of

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        return answers.loss.amin(1), answers.margin.amax(1)

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        margins = [min(answer.margins) for answer in answers]
        best = max(margins)
        return best, margins.index(best) if best > 0 and best >= self.min_margin else None

    def accepted(self, answers: tuple[Ids, ...]) -> tuple[Ids, ...]:
        return answers
