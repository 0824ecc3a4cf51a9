"""Completes the problems whose goal compares with a reference, which takes the model itself."""

from collections.abc import Sequence
from dataclasses import replace

from pipeline.core.errors import PairError
from pipeline.core.records import Pair
from pipeline.engine.requests import Parallel, Steps
from pipeline.goals.goal import Goal
from pipeline.goals.problem import Problem
from pipeline.models.model import Model
from pipeline.verifier.verdict import LONE_CHECK, Expect


def completed(model: Model, problem: Problem) -> Steps[Problem]:
    """The reference's first choice stands in for a target that was not given."""
    if not problem.reference_input:
        return problem
    model.check_fits(problem.reference_input, 0)
    logits = (yield Expect(problem.reference_input)).answer
    return replace(problem, reference=logits, target=problem.target or (int(logits.argmax()),))


def problems_of(
    model: Model, pairs: Sequence[Pair], goal: Goal
) -> Steps[list[Problem | PairError]]:
    def pose(pair: Pair) -> Steps[Problem | PairError]:
        try:
            return (yield from completed(model, model.layout.pose(pair, goal)))
        except PairError as error:
            return error

    loads = [round(LONE_CHECK * (1 + pair.rough_tokens)) for pair in pairs]
    found: list[Problem | PairError] = yield Parallel(
        list(map(pose, pairs)), loads if goal.reference_column else None
    )
    return found
