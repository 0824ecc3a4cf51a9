"""The usual goal: greedy decoding writes the target."""

from collections.abc import Sequence

from pipeline.goals.goal import Goal, ReplayedAnswer, ScoredAnswers, Tensor


class Say(Goal):
    kind = "say"
    wording = "steers {} to the target"
    needs_target = True
    adds_tokens = False

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        return answers.loss[:, 0], answers.margin[:, 0]

    def check(self, answers: Sequence[ReplayedAnswer]) -> tuple[float, int | None]:
        return min(answers[0].margins), None
