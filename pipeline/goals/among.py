"""The target is likelier than each rival that the pair lists, as a classifier is scored."""

import math
from collections.abc import Sequence

from pipeline.core.errors import PairError
from pipeline.core.records import Ids
from pipeline.core.settings import Text, setting
from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor, softplus


class Among(Goal):
    kind = "among"
    wording = "makes {} prefer the target to its rivals"
    needs_answers = True

    among: Text | None = setting(None, "The target need only beat the rival answers listed here.")

    @property
    def column(self) -> str | None:
        return self.among

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        own = answers.log_likelihood[:, 0]
        rivals = answers.log_likelihood.masked_fill(answers.padding, -math.inf)[:, 1:]
        return softplus(rivals.logsumexp(1) - own + self.min_margin), own - rivals.amax(1)

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        totals = [sum(answer.log_probabilities) for answer in answers]
        return totals[0] - max(totals[1:]), totals.index(max(totals))

    def others(self, target: Ids, listed: Sequence[Ids]) -> tuple[Ids, ...]:
        if target in listed:
            raise PairError("A rival answer has the target's own tokens. Remove it from the list.")
        return super().others(target, listed)
