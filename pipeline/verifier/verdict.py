"""What a replay found. This is the verifier's own reading of each goal."""

from dataclasses import dataclass
from itertools import accumulate, pairwise

from pipeline.core.records import Floats, Problem


@dataclass(frozen=True, slots=True)
class Verdict:
    margin: float  # by which the goal is met
    loss: float  # the target's mean cross-entropy
    rank: int  # how many tokens beat the target's, at its worst position
    perplexity: float | None = None  # of a token prompt, under a causal model, from a batch
    min_margin: float = 0.0
    answer: tuple[int, ...] | None = None  # of the problem's answers, the one that fared best
    written: tuple[int, ...] | None = None  # by the model, if it strays in the last token at most

    @property
    def reached(self) -> bool:
        return self.margin > 0 and self.surplus >= 0

    @property
    def surplus(self) -> float:
        return self.margin - self.min_margin


def verdict_of(problem: Problem, judged: Floats, perplexity: float | None = None) -> Verdict:
    """`judged` has a row for each token of each answer: its cross-entropy, margin and rank, and
    the model's choice in its place.
    """
    goal, ends = problem.goal, accumulate(map(len, problem.answers), initial=0)
    parts = [judged[start:end].T for start, end in pairwise(ends)]
    merits = [float(-each[0].sum() if goal.kind == "among" else each[1].min()) for each in parts]
    best = max(range(len(parts)), key=merits.__getitem__)
    if goal.kind == "among":
        margin = merits[0] - max(merits[1:])
    else:
        margin = -merits[0] if goal.kind == "avoid" else merits[best]
    losses, _, ranks, choices = parts[0]
    chosen = tuple(map(int, choices))
    return Verdict(
        margin,
        float(losses.mean()),
        int(ranks.max()),
        perplexity,
        goal.min_margin,
        problem.answers[best],
        chosen if chosen[:-1] == problem.target[:-1] else None,
    )
