"""What one pair's search has found and spent. Only the verifier can enter a success."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pipeline.core.errors import PairError
from pipeline.core.records import NO_PROMPT, Problem, Prompt, PromptKind, Status, Tokens
from pipeline.engine.requests import NextRound, Steps
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.search.config import SearchConfig
from pipeline.search.prompts import PromptKey, key_of
from pipeline.search.trace import Trace
from pipeline.verifier.replay import Replay, Write
from pipeline.verifier.verdict import Verdict


@dataclass(frozen=True)
class Finding:
    prompt: Prompt
    verdict: Verdict


class SearchState(Account):
    def __init__(
        self, runtime: Runtime, problem: Problem, config: SearchConfig, prompt_kind: PromptKind
    ) -> None:
        super().__init__(runtime.traits.band, (0, *config.lengths), price=problem.passes)
        self.problem, self.config, self.prompt_kind = problem, config, prompt_kind
        self.allow(config.depth.most_passes)
        self.findings: dict[PromptKey, Finding] = {}
        self.shortest = math.inf  # the length of the shortest success
        self.shortest_soft = math.inf  # and of the shortest soft prompt that worked on the way
        self.reached_after: dict[int, float] = {}  # passes, by the length of each success
        self.as_text: dict[PromptKey, bool] = {}
        self.base_output: str | None = None
        self.wants_output = True  # whether that is worth a pass
        # By length, as the engine saw them: a margin beyond the goal's, and the prompt.
        self.closest: dict[int, tuple[float, Prompt]] = {}
        self.failed_cuts: set[PromptKey] = set()  # one token shorter than a success
        self.pruned = False  # whether the shortest success needs every one of its tokens
        self.swept = 0  # every allowed prompt up to this length has been tried
        self.cursor = 0  # and so many of the prompts that are being gone through
        self.notes: dict[str, Any] = {}  # the method's own
        self.earlier = [0.0] * len(self.ks)  # what earlier runs spent on each length
        self.due = True  # whether there is anything to search for
        self.exhausted = False  # whether the method has tried all that it ever would
        self.error: str | None = None
        self.error_from = 0  # the least length that the error concerns
        self.trace = Trace() if config.trace else None
        self._model, self._paid_for_output = runtime.model, False
        self._typed_only = config.typed_only and prompt_kind == "tokens"
        self._suggested: dict[int, Tokens] = {}  # by length

    def allow(self, budget: float) -> None:
        self.budget, self.limit = budget, budget - self.config.closing_replays * self.price

    @property
    def can_replay(self) -> bool:
        return self.affordable >= 1 + self._typed_only

    @property
    def base(self) -> Verdict | None:
        """The verdict with no prompt."""
        finding = self.findings.get(key_of(NO_PROMPT))
        return finding.verdict if finding else None

    @property
    def accepted(self) -> Sequence[tuple[int, ...]]:
        return self.problem.accepted

    def open(self) -> Steps[None]:
        longest = max((k for k in self.ks if k < self.shortest), default=0)
        self._model.check_fits(self.problem, longest)
        if self.base:
            return
        if self.affordable < 2:
            raise PairError(
                f"One prompt takes {self.price} passes with this pair's answers, so the budget "
                f"must be at least {(self.config.closing_replays + 2) * self.price}."
            )
        verdict = yield from self._replay(NO_PROMPT)
        if not math.isfinite(verdict.loss):
            raise PairError(
                f"The model's output is not a number in {self._model.precision}. "
                "If that is an overflow, bf16 or fp32 avoids it."
            )
        if written := (self.base or verdict).written:
            self._set_base_output(written)
        elif self.wants_output and self.affordable >= 2:
            self._paid_for_output = True
            self.costs[0].passes += 1
            self.spent += 1

    def write_base_output(self) -> Steps[None]:
        """Where the replay did not show it. That takes a forward for each token, so a shard asks
        for all of its pairs at once, and `open` has set the pass aside.
        """
        if self._paid_for_output:
            with suppress(PairError):
                reply = yield Write(self.problem)
                self.costs[0].seconds += reply.seconds
                self._set_base_output(reply.answer)

    def consider(self, prompt: Prompt, margin: float, tolerance: float = 0.0) -> Steps[None]:
        """Takes the engine's word on a prompt, and replays it if it may be a shorter success."""
        if self._replayed(prompt):
            return
        if margin > -tolerance and len(prompt) < self.shortest and self.can_replay:
            yield from self._replay(prompt)
        elif margin > self.closest.get(len(prompt), (-math.inf,))[0]:
            self.closest[len(prompt)] = margin, prompt.copy()

    def suggest(self, prompt: Tokens) -> None:
        """Leaves a prompt that another pair's search saw produce this target."""
        if self.due and not self._replayed(prompt):
            self._suggested.setdefault(len(prompt), prompt.copy())

    def consider_suggestions(self) -> Steps[None]:
        while self._suggested:
            yield from self.consider(self._suggested.pop(min(self._suggested)), math.inf)

    def replay_soft(self, vectors: Prompt) -> Steps[None]:
        verdict = yield from self.replay(self.problem, vectors, len(vectors))
        if verdict and verdict.reached:
            self.shortest_soft = min(self.shortest_soft, len(vectors))

    def close(self) -> Steps[None]:
        """Replays the closest misses, and then the shortest success as text."""
        if self.error is None:
            with suppress(PairError):  # A row then keeps a miss that was replayed before.
                yield from self._replay_closest_misses()
        self.limit = self.budget
        if self.shortest <= self.ks[-1] and self.prompt_kind == "tokens":
            yield NextRound()
            yield from self._holds_as_text(self.best(self.ks[-1]).prompt)

    def status(self, k: int) -> Status:
        """After an error, the rows that were already reached or proven stay so."""
        if self.shortest <= k:
            return "reached"
        if self.swept > 0 and k <= self.swept:
            return "unreachable"
        return "error" if self.error is not None and k >= self.error_from else "not_found"

    def best(self, k: int) -> Finding:
        """The shortest success within `k`, or else the closest miss that was replayed."""

        def merit(finding: Finding) -> tuple[float, float]:
            brevity = -len(finding.prompt) if finding.verdict.reached else -math.inf
            return brevity, finding.verdict.margin

        return max((f for f in self.findings.values() if len(f.prompt) <= k), key=merit)

    def closest_of_length(self, k: int) -> tuple[float, Prompt] | None:
        """Replayed or not, after its margin beyond the goal's. A stored miss has no vectors."""
        known = [(f.verdict.surplus, f.prompt) for f in self.findings.values()]
        whole = [e for e in (*known, *self.closest.values()) if len(e[1]) == k and e[1].size]
        return max(whole, key=lambda each: each[0], default=None)

    def passes_to_reach(self, k: int) -> float | None:
        """What had been spent when a prompt of at most `k` tokens first held."""
        return min((at for length, at in self.reached_after.items() if length <= k), default=None)

    def enter(self, prompt: Prompt, verdict: Verdict, spent: float) -> None:
        self.findings[key_of(prompt)] = Finding(prompt.copy(), verdict)
        if verdict.reached:
            self.pruned &= len(prompt) >= self.shortest
            self.shortest = min(self.shortest, len(prompt))
            self.reached_after.setdefault(len(prompt), spent)

    def _set_base_output(self, written: Sequence[int]) -> None:
        ends = (n for n, token in enumerate(written, 1) if token in self._model.vocabulary.ends)
        said = self.problem.saying(tuple(written[: next(ends, None)]))
        self.base_output = self._model.layout.target_text(said)

    def _replay(self, prompt: Prompt) -> Steps[Verdict]:
        verdict: Verdict = yield from self.ask(Replay(self.problem, prompt), len(prompt))
        yield from self._record(prompt, verdict)
        return verdict

    def _record(self, prompt: Prompt, from_batch: Verdict) -> Steps[None]:
        must_type = self._typed_only and len(prompt) > 0
        claim = Replay(self.problem, prompt)
        verdict = yield from self.confirm(claim, from_batch, len(prompt), keep=must_type)
        if verdict is None or not math.isfinite(verdict.loss):
            return
        if must_type and verdict.reached and not (yield from self._holds_as_text(prompt)):
            return
        self.enter(prompt, verdict, self.spent)
        if self.trace:
            self.trace.add_replay(len(prompt), self.spent, verdict.loss, verdict.margin)

    def _replay_closest_misses(self) -> Steps[None]:
        """For each row that is not reached, any prompt that comes nearer than what it has."""
        misses, bar, previous = [], -math.inf, 0
        for k in (k for k in self.ks[1:] if k < self.shortest):
            within = [each for length, each in self.closest.items() if previous < length <= k]
            margin, prompt = max(within, key=lambda each: each[0], default=(-math.inf, NO_PROMPT))
            bar, previous = max(bar, self.best(k).verdict.surplus), k
            if margin > bar and not self._replayed(prompt):
                misses.append(prompt)
                bar = margin
        self.limit = self.budget - (not self._typed_only) * self.price
        if misses := misses[: int(min(max(self.affordable, 0), len(misses)))]:
            yield NextRound()
            verdicts = yield from self.replay_together([Replay(self.problem, p) for p in misses])
            for prompt, verdict in zip(misses, verdicts, strict=True):
                if len(prompt) < self.shortest:
                    yield from self._record(prompt, verdict)

    def _replayed(self, prompt: Prompt) -> bool:
        return key_of(prompt) in self.findings or key_of(prompt) in self.as_text

    def _holds_as_text(self, prompt: Prompt) -> Steps[bool]:
        if key_of(prompt) not in self.as_text:
            self.as_text[key_of(prompt)] = yield from self._replay_as_text(prompt)
        return self.as_text[key_of(prompt)]

    def _replay_as_text(self, prompt: Prompt) -> Steps[bool]:
        tokens, length = prompt.tolist(), len(prompt)
        typed = self._model.layout.retype(self.problem, tokens)
        if typed.after == (*self.problem.before, *tokens, *self.problem.after):
            return True
        if not typed.after or self.affordable < 1:
            return False
        try:
            self._model.check_fits(typed, 0)
            if self.affordable < 2:  # A batch's narrow verdict could not be checked.
                verdict = yield from self.ask(Replay(typed, NO_PROMPT, alone=True), length)
            else:
                verdict = yield from self.replay(typed, NO_PROMPT, length)
        except PairError:
            return False
        return bool(verdict.reached)
