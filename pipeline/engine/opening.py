"""A long opening that many sequences share, such as a system prompt, is computed once.

The packed forward keeps its keys and values. What is cut off depends on the round alone, and never
on what is kept, so results do not depend on what ran before.
"""

from collections import defaultdict
from collections.abc import Sequence

from pipeline.core.records import Ids
from pipeline.engine.packed import KEPT_OPENING_TOKENS
from pipeline.goals.problem import Problem
from pipeline.models.vocabulary import shared_prefix

SHORTEST_OPENING = 48  # tokens
# An opening's sequences go in batches of their own, which must spare this share of a batch.
_LEAST_SAVING, _MOST_OPENINGS = 1 / 16, 8


def openings(problems: Sequence[Problem], passes: Sequence[int], batch_tokens: int) -> list[Ids]:
    """What to cut off each problem, given its passes: the openings that spare the most."""
    alike = defaultdict(list)
    for index, problem in enumerate(problems):
        if len(problem.before) > SHORTEST_OPENING:
            alike[problem.before[:SHORTEST_OPENING]].append(index)
    found = []
    for indices in alike.values():
        # Each keeps a token, whose logits predict the first of the prompt or of the target.
        heads = [problems[index].before[:-1] for index in indices]
        opening = heads[0][: shared_prefix(min(heads), max(heads))]
        rows = sum(passes[index] * problems[index].passes for index in indices)
        found.append((rows * len(opening), opening, indices))
    chosen: dict[int, Ids] = {}
    room = KEPT_OPENING_TOKENS
    for saving, opening, indices in sorted(found, reverse=True)[:_MOST_OPENINGS]:
        if saving >= _LEAST_SAVING * batch_tokens and (len(opening) <= room or not chosen):
            chosen |= dict.fromkeys(indices, opening)
            room -= len(opening)
    return [chosen.get(index, ()) for index in range(len(problems))]
