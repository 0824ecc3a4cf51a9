"""The next token's distribution is near the one that another text gives, with no prompt."""

from typing import Self

import numpy as np
from pydantic import PositiveFloat, model_validator

from pipeline.core.settings import Text, setting
from pipeline.goals.goal import Goal, ReplayedAnswers, ScoredAnswers, Tensor


class Like(Goal):
    """The divergence is KL(reference ‖ prompted), in nats."""

    kind = "like"
    adds_tokens = False
    reads_logits = True

    like: Text | None = setting(
        None, "Match the next token's distribution when this column's text is the state."
    )
    max_divergence: PositiveFloat | None = setting(None, "From that distribution, in nats.")

    @model_validator(mode="after")
    def _has_both(self) -> Self:
        if self.like is None or self.max_divergence is None:
            raise ValueError("Give --like COLUMN and --max-divergence D together")
        return self

    def score(self, answers: ScoredAnswers) -> tuple[Tensor, Tensor]:
        theirs = answers.upload(answers.problem.reference).softmax(0)
        ours = answers.logits.log_softmax(1).nan_to_num(float("nan"))
        divergence = theirs.xlogy(theirs).sum() - ours @ theirs
        return divergence, self.max_divergence - divergence

    def check(self, answers: ReplayedAnswers) -> tuple[float, int | None]:
        theirs, ours = (
            _log_probabilities(each) for each in (answers.problem.reference, answers.logits)
        )
        possible = theirs > -np.inf
        divergence = np.exp(theirs[possible]) @ (theirs[possible] - ours[possible])
        return self.max_divergence - divergence, None

    @property
    def reference_column(self) -> str | None:
        return self.like

    @property
    def first_choice_suffices(self) -> bool:
        return False

    @property
    def name(self) -> str:
        return super().name.replace(
            "like", f"like {self.like}, max_divergence {self.max_divergence:g}", 1
        )

    def in_words(self, model: str) -> str:
        nats = f"{self.max_divergence:g} nats"
        return f"brings {model} within {nats} of what it expects after the column {self.like}"


def _log_probabilities(logits: Tensor) -> Tensor:
    behind = logits.astype(np.float64) - logits.max()
    return behind - np.log(np.exp(behind).sum())
