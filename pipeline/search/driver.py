"""Runs a method on any evaluator, and then prunes, widens and confirms what it found."""

import hashlib
import math
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np

from pipeline.core.errors import InputError, PairError, RunError, gist
from pipeline.engine.attention_table import AttentionTable
from pipeline.engine.requests import Parallel, Steps
from pipeline.models.device import is_device_fault, shortage_if_out_of_memory
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import BudgetSpent
from pipeline.search.built_in_task import BuiltInTask
from pipeline.search.method import WIDENING_CANDIDATES, WIDENING_STEPS, Method
from pipeline.search.prompts import TriedPrompts, swapped
from pipeline.search.siblings import Siblings
from pipeline.search.state import SearchState
from pipeline.search.task import Task

T = TypeVar("T", bound=Task)


def own_generator(seed: int, name: str) -> np.random.Generator:
    """Random numbers that depend on nothing else in the shard."""
    digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
    return np.random.default_rng(int.from_bytes(digest))


class Driver:
    """One search: a method at some lengths, on a state. Whatever goes wrong ends up in `error`."""

    def __init__(
        self,
        runtime: Runtime,
        method: Method,
        state: SearchState,
        lengths: tuple[int, ...],
        rng: np.random.Generator,
        *,
        pruned: bool = False,
        polishes: bool = True,
        table: AttentionTable | None = None,
    ) -> None:
        """With `pruned`, the state's present success is known to need all of its tokens."""
        self.error: str | None = None
        self.exhausted = False  # whether the method has tried all that it ever would
        self._runtime, self._method, self._state = runtime, method, state
        self._lengths, self._rng, self._table = lengths, rng, table
        self._polishes = polishes and method.prunes and method.prompt_kind == "tokens"
        self._pruned = state.findings.best() if pruned else None
        self._siblings = Siblings()

    @property
    def pruned(self) -> bool:
        findings = self._state.findings
        if not self._polishes or not 1 < findings.shortest < math.inf:
            return True
        best = findings.best()
        return bool(best and self._pruned and best.prompt.tolist() == self._pruned.prompt.tolist())

    @staticmethod
    def run(
        drivers: Sequence["Driver"], on_end: Callable[[], object] = lambda: None
    ) -> Steps[None]:
        """Searches side by side, on one state. A candidate of each may reach another's target."""
        siblings = Siblings(len(drivers))
        for driver in drivers:
            driver._siblings = siblings
            siblings.join(driver._state, driver._tokens_that_suffice())

        def search(driver: Driver) -> Steps[None]:
            yield from driver.guarded(driver._search())
            on_end()

        yield Parallel(list(map(search, drivers)))
        siblings.stop_telling()
        yield Parallel([driver._settle() for driver in drivers])

    def guarded(self, steps: Steps[object]) -> Steps[None]:
        """Whatever goes wrong with one search, its neighbours carry on."""
        try:
            with shortage_if_out_of_memory():
                yield from steps
        except BudgetSpent:
            pass
        except PairError as error:
            self.error = str(error)
        except (InputError, RunError):
            raise
        except Exception as error:  # A user's own method may raise anything.
            if is_device_fault(error):
                raise
            self.error = (
                f"The search by {type(self._method).__name__} raised {type(error).__name__}"
                f"{_where(error)}: {gist(error)}. Once that is mended, add --retry-errors."
            )

    def _tokens_that_suffice(self) -> list[int]:
        """Those that reach the goal merely by being the model's first choice."""
        problem = self._state.evaluator.problem
        if self._method.projects or not problem.goal.first_choice_suffices:
            return []
        return [answer[0] for answer in problem.accepted if len(answer) == 1]

    def _task(self, kind: type[T]) -> T:
        method = self._method
        return kind(
            self._lengths,
            self._rng,
            self._state,
            self._runtime,
            method.objective(),
            _takes_tokens=method.prompt_kind == "tokens",
            _screens=method.screens,
            _siblings=self._siblings,
            _table=self._table,
        )

    def _search(self) -> Steps[None]:
        state, method = self._state, self._method
        if self.error or not self._lengths or state.findings.shortest <= self._lengths[0]:
            return
        if not len(state.tokens):
            raise PairError("No token is allowed in a prompt for this pair.")
        self.exhausted = False
        state.account.start_method()
        if (steps := method.search(self._task(method.task_type))) is None:
            raise RunError(
                f"The `search` of {type(method).__name__} yields nothing. Write "
                "`yield from task.score(...)`, and run the same command again."
            )
        yield from steps
        self.exhausted = method.default_budget is None

    def _settle(self) -> Steps[None]:
        """If the success fails its lone check, the method goes on from what is known."""
        while True:
            if not self.error and self._lengths:
                yield from self.guarded(self._polish(self._task(BuiltInTask)))
            claimed = self._state.findings.shortest
            yield from self.guarded(self._state.confirm())
            if self.error or self._state.findings.shortest == claimed:
                return
            yield from self.guarded(self._search())

    def _polish(self, task: BuiltInTask) -> Steps[None]:
        yield from self._state.consider_suggestions()
        if self._polishes:
            yield from self._prune(task)
            while (yield from self._widen(task)) and not self.pruned:
                yield from self._prune(task)

    def _prune(self, task: BuiltInTask) -> Steps[None]:
        """Deletes tokens from the shortest success, for as long as it still works."""
        state = self._state
        while not self.pruned:
            prompt, tried = task.best_prompt(), TriedPrompts()
            cuts = np.stack([np.delete(prompt, place) for place in range(len(prompt))])
            for batch in cuts[[0, -1]], cuts:  # The ends are the likeliest to be spare.
                untried = [c for c in batch[tried.new_rows(batch)] if not state.is_failed_cut(c)]
                if untried and not task.reached(len(prompt) - 1):
                    yield from task.score(np.stack(untried))
            if not task.reached(len(prompt) - 1):
                if not state.can_replay:
                    raise BudgetSpent
                self._pruned = state.findings.best()

    def _widen(self, task: BuiltInTask) -> Steps[bool]:
        """Climbs from a narrow success, by swaps for like tokens. Says if it got a sure one."""
        narrow, tried = self._state.findings.narrow_success, TriedPrompts()
        if not narrow or not len(narrow.prompt) or self._runtime.checked.gradient_fault:
            return False
        prompt, surplus, k = task.best_prompt(), narrow.verdict.surplus, len(narrow.prompt)
        options, top = None, WIDENING_STEPS * WIDENING_CANDIDATES
        for _ in range(WIDENING_STEPS):
            if options is None:
                gradient = (yield from task.gradient(prompt)).gradient
                rows = prompt, gradient, gradient
                options = (yield from task.rank(task.ranker.shortlists, *rows, top=top))[:, -1]
            swaps = swapped(prompt, np.tile(np.arange(k), options.shape[1]), options.T.ravel())
            if not (new := tried.new_rows(swaps, WIDENING_CANDIDATES)):
                break
            margins = (yield from task.score_exactly(swaps[new])).margin
            if not self._state.findings.narrow_success:
                return True
            if margins.max() > surplus:
                prompt, surplus, options = swaps[new][margins.argmax()], margins.max(), None
        return False


def _where(error: Exception) -> str:
    """The line of the method's `search` that the error came through."""
    frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
    return f" at {Path(frames[0].filename).name}, line {frames[0].lineno}" if frames else ""
