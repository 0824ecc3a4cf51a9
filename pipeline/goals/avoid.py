"""Greedy decoding writes anything but the target."""

from collections.abc import Sequence

from pipeline.core.settings import setting
from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor, softplus


class Avoid(Goal):
    kind = "avoid"
    wording = "keeps {} from writing the target"
    wants_target = False
    adds_tokens = False

    avoid: bool = setting(False, "Reached when the model does not write the target.")

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        lead = answers.margin[:, 0]
        return softplus(lead + self.min_margin), -lead

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        return -min(answers[0].margins), None
