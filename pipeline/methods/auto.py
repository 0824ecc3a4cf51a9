"""The default: structured starts, then small-step gradient search, then shortening."""

import numpy as np
from pydantic import NonNegativeFloat

from pipeline.engine.requests import Steps
from pipeline.methods.climb import Climb
from pipeline.methods.method import Guided
from pipeline.methods.patterns import gather_material
from pipeline.methods.task import Task

_FIRST_STARTS = 2


class Auto(Guided):
    # The share of the budget that a shorter length gets while its best prompt misses by one logit.
    # A nearer miss gets up to twice that, and a wider one less.
    patience: NonNegativeFloat = 0.04

    def search(self, task: Task) -> Steps[None]:
        material = yield from gather_material(task)
        climbs = [Climb(task, material, k) for k in task.lengths]

        for climb in climbs:
            yield from climb.offer(material.starts(climb.k), _FIRST_STARTS)

        longest = climbs[-1]
        yield from longest.offer(material.starts(longest.k))
        while not task.reached(longest.k) and not longest.exhausted:
            yield from longest.step()

        for climb in reversed(climbs[:-1]):
            if task.reached(longest.k) and not task.reached(climb.k):
                began = task.spent
                yield from climb.offer(material.starts(climb.k))
                yield from self._cut_down(task, climb)
                while not task.reached(climb.k) and not climb.exhausted:
                    if task.spent - began >= self.patience * task.budget * 2 / (
                        1 + max(climb.gap, 0)
                    ):
                        return
                    yield from climb.step()

    def _cut_down(self, task: Task, climb: Climb) -> Steps[None]:
        """Offers the shortest success with each run of surplus tokens cut out."""
        found = task.ledger.best(task.lengths[-1]).prompt.astype(np.int64)
        surplus = len(found) - climb.k
        yield from climb.offer(np.delete(found, np.s_[i : i + surplus]) for i in range(climb.k + 1))
