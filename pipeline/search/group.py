"""The searches of the pairs that share a state."""

import hashlib
import traceback
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import numpy as np

from pipeline.core.errors import InputError, PairError, RunError, gist
from pipeline.core.records import NO_PROMPT, Tokens
from pipeline.engine.requests import Parallel, Steps
from pipeline.models.device import is_device_fault, shortage_if_out_of_memory
from pipeline.runtime.runtime import Runtime
from pipeline.search.method import Search
from pipeline.search.prompts import AllowedTokens
from pipeline.search.pruning import prune
from pipeline.search.state import SearchState
from pipeline.search.task import BudgetSpent, Task

# Generous bounds on how far the engine's order of the same arithmetic moves a margin.
_ROUNDING = {"fp32": 0.02, "fp16": 0.25}
_COARSE_ROUNDING = 1.0


class SearchGroup:
    def __init__(self, runtime: Runtime, search: Search, states: dict[str, SearchState]) -> None:
        """`states` are keyed by pair id."""
        self._runtime, self._method, self._config = runtime, search.method, search.config
        self._states = states
        self._siblings: dict[int, list[Task]] = defaultdict(list)
        self._tasks: list[Task] = []

    @property
    def load(self) -> int:
        """About how many tokens its searches ask for in a round."""
        k = max(self._config.lengths, default=0)
        tokens = sum(state.price * state.problem.length(k) for state in self._states.values())
        return tokens * self._method.step_width()

    def search(self, on_end: Callable[[], object] = lambda: None) -> Steps[None]:
        def search(task: Task, state: SearchState) -> Steps[None]:
            yield from self._guarded(state, self._search(task, state))
            on_end()

        self._tasks = [self._task(name, state) for name, state in self._states.items()]
        yield Parallel(list(map(search, self._tasks, self._states.values())))

    def close(self) -> Steps[None]:
        """Only once all searches have ended, since until then one may reach another's target."""
        self._siblings.clear()
        yield Parallel(list(map(self._close, self._tasks, self._states.values())))

    def _task(self, pair_id: str, state: SearchState) -> Task:
        runtime, problem = self._runtime, state.problem
        vocabulary, goal = runtime.model.vocabulary, problem.goal
        # The engine shows a model the whole target, which one that cannot batch may look at.
        trusted = runtime.traits.batches or max(map(len, problem.answers)) == 1
        rounding = _ROUNDING.get(runtime.model.precision, _COARSE_ROUNDING) * problem.margin_terms
        # A search that goes on must not draw again what it has tried.
        name = f"{pair_id}, after {state.spent:.0f}" if state.spent else pair_id
        task = Task(
            state,
            self._siblings,
            vocabulary=vocabulary,
            tokens=AllowedTokens(vocabulary.allowed, self._banned(state)),
            embeddings=runtime.embeddings,
            objective=self._method.objective(),
            rng=own_generator(self._config.seed, name),
            rounding=rounding if trusted else np.inf,
            shares_state=len(self._states) > 1,
            screening=self._method.screens,
        )
        is_enough = goal.kind != "avoid" and not goal.min_margin  # to be the model's first choice
        shares = len(self._states) > 1 and not self._method.projects
        for answer in problem.accepted if is_enough and shares else ():
            if len(answer) == 1:
                self._siblings[answer[0]].append(task)
        return task

    def _banned(self, state: SearchState) -> Tokens:
        vocabulary, config = self._runtime.model.vocabulary, self._config
        if config.echo and config.overlap:
            return NO_PROMPT
        alike = vocabulary.echoes if config.overlap else vocabulary.overlaps
        return np.concatenate([alike(answer) for answer in state.accepted])

    def _search(self, task: Task, state: SearchState) -> Steps[None]:
        yield from state.open()
        if not task.lengths or task.reached(task.lengths[0]):
            return
        if not len(task.tokens):
            raise PairError("No token is allowed in a prompt for this pair.")
        if (steps := self._method.search(task)) is None:
            raise RunError(
                f"The `search` of {type(self._method).__name__} yields nothing. Write "
                "`yield from task.score(...)`, and run the same command again."
            )
        yield from steps
        state.exhausted = self._method.default_budget is None

    def _close(self, task: Task, state: SearchState) -> Steps[None]:
        state.pruned |= not self._method.prunes or state.prompt_kind != "tokens"
        if state.error is None and task.lengths:
            yield from self._guarded(state, state.consider_suggestions())
            yield from self._guarded(state, prune(task, state))
        yield from self._guarded(state, state.close())

    def _guarded(self, state: SearchState, steps: Steps[None]) -> Steps[None]:
        """Whatever goes wrong with one pair, its neighbours carry on."""
        try:
            with shortage_if_out_of_memory():
                yield from steps
        except BudgetSpent:
            pass
        except PairError as error:
            state.error = str(error)
        except (InputError, RunError):
            raise
        except Exception as error:  # A user's own method may raise anything.
            if is_device_fault(error):
                raise
            state.error = (
                f"The search by {type(self._method).__name__} raised {type(error).__name__}"
                f"{_where(error)}: {gist(error)}. Once that is mended, add --retry-errors."
            )


def own_generator(seed: int, pair_id: str) -> np.random.Generator:
    """Random numbers that depend on nothing else in the shard."""
    digest = hashlib.sha256(f"{seed}:{pair_id}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


def _where(error: Exception) -> str:
    """The line of the method's `search` that the error came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    return f" at {Path(frames[0].filename).name}, line {frames[0].lineno}" if frames else ""
