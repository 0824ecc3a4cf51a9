"""The searches of the pairs that share a state."""

import hashlib
from collections import defaultdict

import numpy as np

from pipeline.engine.embeddings import Embeddings
from pipeline.engine.requests import Steps
from pipeline.errors import PairError
from pipeline.methods.ledger import Ledger
from pipeline.methods.table import Rules
from pipeline.methods.task import BudgetSpent, Task
from pipeline.models.model import Model
from pipeline.records import NO_PROMPT, Problem

# Generous bounds on how far two orders of the same arithmetic move a margin.
_ROUNDING = {"fp32": 0.02, "fp16": 0.25, "bf16": 1.0, "int8": 1.0}


class Team:
    def __init__(
        self, model: Model, embeddings: Embeddings, rules: Rules, problems: dict[str, Problem]
    ) -> None:
        """`problems` are keyed by pair id."""
        self._method = rules.method
        siblings: dict[int, list[Task]] = defaultdict(list)
        objective = rules.method.objective()
        self.tasks = {
            pair_id: Task(
                ledger=Ledger(model, problem, rules),
                vocabulary=model.vocabulary,
                embeddings=embeddings,
                objective=objective,
                rng=own_generator(rules.seed, pair_id),
                banned=NO_PROMPT if rules.echo else model.vocabulary.echoes(problem.target),
                rounding=_ROUNDING[model.precision],
                shares_state=len(problems) > 1,
                siblings=siblings,
            )
            for pair_id, problem in problems.items()
        }
        for task in self.tasks.values():
            if len(task.problem.target) == 1 and not rules.method.projects:
                siblings[task.problem.target[0]].append(task)

    def searches(self) -> list[Steps[None]]:
        return [self._search(task) for task in self.tasks.values()]

    def close(self) -> dict[str, Ledger]:
        """Call once all searches have ended: until then one may still reach another's target."""
        for task in self.tasks.values():
            task.ledger.close()
        return {pair_id: task.ledger for pair_id, task in self.tasks.items()}

    def _search(self, task: Task) -> Steps[None]:
        try:
            task.ledger.open()
            if task.lengths and not task.reached(0):
                if not len(task.allowed):
                    raise PairError("No token is allowed in a prompt for this pair.")
                yield from self._method.search(task)
        except BudgetSpent:
            pass
        except PairError as error:
            task.ledger.error = str(error)


def own_generator(seed: int, pair_id: str) -> np.random.Generator:
    """Random numbers that depend on nothing else in the shard."""
    digest = hashlib.sha256(f"{seed}:{pair_id}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))
