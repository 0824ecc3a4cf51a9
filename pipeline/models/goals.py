"""A pair under a study's goal, as one model's tokens."""

from dataclasses import replace

from pipeline.core.errors import PairError
from pipeline.core.records import Goal, Pair, Problem
from pipeline.models.layout import Layout
from pipeline.settings.goal import GoalSettings


def pose(layout: Layout, pair: Pair, goal: GoalSettings) -> Problem:
    problem = layout.pose(pair)
    listed = (replace(pair, target=answer, target_ids=None) for answer in pair.answers)
    others = dict.fromkeys(layout.pose(each).target for each in listed)
    if goal.among and problem.target in others:
        raise PairError("A rival answer has the target's own tokens. Remove it from the list.")
    others.pop(problem.target, None)
    return replace(problem, goal=Goal(goal.goal_kind, tuple(others), goal.min_margin))
