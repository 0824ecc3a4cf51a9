"""What may be asked of the verifier, and what a replay found. None of it needs torch."""

import math
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise

import numpy as np

from pipeline.core.records import Floats, Ids, Prompt
from pipeline.goals.goal import Goal, ReplayedAnswer, ReplayedAnswers
from pipeline.goals.problem import Problem

LONE_CHECK = 130  # how many replays in a batch take a GPU as long as one alone


@dataclass(slots=True)
class Replay:
    """Does this prompt reach the goal? Answered with a `Verdict`."""

    problem: Problem
    prompt: Prompt
    alone: bool = False
    perplexity: bool = True  # whether the prompt's is wanted, which takes logits at its positions

    def __post_init__(self) -> None:
        self.perplexity |= self.problem.goal.max_perplexity is not None
        if not len(self.prompt):
            self.problem = self.problem.without_prompt()


@dataclass(slots=True)
class Write:
    """What does the model write with no prompt, in as many tokens as the target has?"""

    problem: Problem


@dataclass(slots=True)
class Expect:
    """What logits does `generate` first choose from, with no prompt and on a batch of one?"""

    problem: Problem


@dataclass(frozen=True, slots=True)
class Verdict:
    margin: float  # by which the goal is met
    loss: float  # the target's mean cross-entropy
    rank: int  # how many tokens beat the target's, at its worst position
    perplexity: float | None = None  # of a token prompt, under a causal model, from a batch
    min_margin: float = 0.0
    answer: Ids | str | None = None  # that the goal names, or its text if it was stored
    written: tuple[int, ...] | None = None  # by the model, if it strays in the last token at most
    narrow: bool = False  # whether a batch's rounding may have decided it
    leeway: float = math.inf  # the least by which anything else that decided it did so
    way: Ids = ()  # under a horizon, the continuation for a search to hold

    @property
    def reached(self) -> bool:
        return self.margin > 0 and self.surplus >= 0

    @property
    def surplus(self) -> float:
        return self.margin - self.min_margin


def with_perplexity(verdict: Verdict, goal: Goal, perplexity: float | None) -> Verdict:
    """A prompt over the goal's limit misses, by at least the logarithm of its excess."""
    slack = (
        goal.most_surprisal - math.log(perplexity)
        if perplexity and goal.max_perplexity
        else math.inf
    )
    margin = verdict.margin if slack >= 0 else min(verdict.margin, goal.min_margin + slack)
    return replace(
        verdict, margin=margin, perplexity=perplexity, leeway=min(verdict.leeway, abs(slack))
    )


def verdict_of(problem: Problem, judged: Floats, logits: Floats | None) -> Verdict:
    """`judged` has a row for each token of each answer: its cross-entropy, margin and rank, the
    model's choice in its place, and its log-probability at the goal's temperature. A last row may
    be that of the selected tokens. `logits` are those at the target, if the goal reads them.
    """
    every = (*problem.answers, *[(int(judged[-1, 3]),)] * bool(problem.selected))
    ends = accumulate(map(len, every), initial=0)
    parts = [judged[start:end].T for start, end in pairwise(ends)]
    answers = [
        ReplayedAnswer(tokens, part[4].tolist(), part[1].tolist())
        for tokens, part in zip(every, parts, strict=True)
    ]
    with problem.goal.blamed():
        given, named = problem.goal.check(ReplayedAnswers(problem, logits, answers))
        margin, answer = float(given), None if named is None else problem.answers[named]
    losses, _, ranks, choices, _ = parts[0]
    chosen = tuple(map(int, choices))
    return Verdict(
        math.nan if np.isnan(judged[:, :2]).any() else margin,
        float(losses.mean()),
        int(ranks.max()),
        None,
        problem.goal.min_margin,
        answer,
        chosen if chosen[:-1] == problem.target[:-1] else None,
    )
