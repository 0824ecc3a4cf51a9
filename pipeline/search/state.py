"""What one search has found and spent. Only a verdict of the verifier can enter a success."""

import math
from collections.abc import Iterator, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from pipeline.core.records import Prompt, Tokens
from pipeline.engine.requests import Parallel, Score, Scores, Steps
from pipeline.search.account import Account, BudgetSpent
from pipeline.search.evaluator import Evaluator
from pipeline.search.findings import Finding, Findings, Trace
from pipeline.search.prompts import SWEEP_CHUNK, AllowedTokens, PromptKey, key_of, numbered_prompts
from pipeline.verifier.verdict import Replay, Verdict


class SearchState:
    def __init__(
        self,
        evaluator: Evaluator,
        account: Account,
        tokens: AllowedTokens,
        trace: Trace | None = None,
    ) -> None:
        self.evaluator, self.account, self.tokens, self.trace = evaluator, account, tokens, trace
        self.findings = Findings()
        self.notes: dict[str, Any] = {}  # the method's own
        self.swept = -1  # Every allowed prompt up to this length has been tried.
        self._cursor = 0  # index of the sweep's next prompt
        self._suggested: dict[int, Tokens] = {}  # by length
        self._refused: set[PromptKey] = set()  # that work, and that the evaluator does not admit
        self._failed_cuts: set[PromptKey] = set()  # one token shorter than a success

    @property
    def can_replay(self) -> bool:
        return self.account.affordable >= self.evaluator.replays

    def ask(self, request: Any, k: int) -> Steps[Any]:
        return self.evaluator.ask(self.account, request, k)

    def score(self, request: Score) -> Steps[Scores]:
        """Claims nothing."""
        prompts, k = request.prompts, request.prompts.shape[1]
        scores: Scores = yield from self.ask(request, k)
        if request.problem is self.evaluator.problem:
            self.note_progress(k, float(scores.loss.min()), float(scores.margin.max()))
            if len(prompts) <= self.findings.shortest == k + 1:  # Pruning need not try them again.
                self._failed_cuts.update(map(key_of, prompts[scores.margin <= 0]))
        return scores

    def has_replayed(self, prompt: Prompt) -> bool:
        return key_of(prompt) in self._refused or self.findings.get(prompt) is not None

    def is_failed_cut(self, prompt: Tokens) -> bool:
        return key_of(prompt) in self._failed_cuts

    def note_progress(self, k: int, loss: float, surplus: float) -> None:
        if self.trace:
            margin = surplus + self.evaluator.problem.goal.min_margin
            self.trace.add(k, self.account.spent, loss, margin)

    def consider(self, prompt: Prompt, surplus: float) -> Steps[None]:
        """Takes the engine's word on a prompt, and replays it if it may be a better success: a
        shorter one, or one that is sure where the best is narrow.
        """
        findings = self.findings
        if self.has_replayed(prompt):
            return
        is_better = surplus > 0 and len(prompt) < findings.shortest
        if len(prompt) == findings.shortest and surplus > self.evaluator.rounding:
            is_better = findings.narrow_success is not None
        if is_better and self.can_replay:
            yield from self.replay(prompt)
        else:
            findings.note_score(prompt, surplus)

    def replay(self, prompt: Prompt) -> Steps[None]:
        """In a batch, whose verdict stands until `confirm` or `decide` checks it."""
        yield from self._enter(prompt, (yield from self._verdict(prompt)))

    def replay_together(self, prompts: Sequence[Prompt]) -> Steps[None]:
        verdicts = yield Parallel(list(map(self._verdict, prompts)))
        for prompt, verdict in zip(prompts, verdicts, strict=True):
            if len(prompt) < self.findings.shortest:
                yield from self._enter(prompt, verdict)

    def prefer(self, prompt: Prompt) -> Steps[bool]:
        """Puts it in place of the shortest success, if it is as short and surely works."""
        self._afford_replay()
        verdict = yield from self._verdict(prompt)
        is_sure = verdict.reached and not verdict.narrow and len(prompt) <= self.findings.shortest
        if is_preferred := is_sure and (yield from self._admits(prompt, verdict)):
            self.findings.replace_successes(Finding(prompt, verdict, self.account.spent))
        return is_preferred

    def confirm(self) -> Steps[bool]:
        """Checks alone the success that would be stored, if it is narrow. Says whether it stands.

        One that fails gives way to the next best. One that cannot be paid for is forgotten.
        """
        stands = True
        while narrow := self.findings.narrow_success:
            if self.account.has_a_prompt_left:
                stands &= yield from self._check_alone(narrow)
            else:
                self.findings.forget(narrow.prompt)
                stands = False
        return stands

    def decide(self, prompt: Prompt) -> Steps[None]:
        """For a proof, which cannot rest on rounding: even a narrow miss is checked alone."""
        if not self.has_replayed(prompt):
            self._afford_replay()
            yield from self.replay(prompt)
        if (finding := self.findings.get(prompt)) and finding.verdict.narrow:
            self._afford_replay()
            yield from self._check_alone(finding)

    def suggest(self, prompt: Tokens) -> None:
        """Leaves a prompt that another pair's search saw produce this target."""
        if not self.has_replayed(prompt):
            self._suggested.setdefault(len(prompt), prompt.copy())

    def consider_suggestions(self) -> Steps[None]:
        while self._suggested:
            prompt = self._suggested.pop(min(self._suggested))
            if len(prompt) < self.findings.shortest:
                yield from self.consider(prompt, math.inf)

    def every_prompt(self, k: int) -> Iterator[Tokens]:
        """In chunks, which are cut before this pair's own bans apply, so that pairs of one state
        stay in step and share each forward. A later run goes on after the last chunk that was done.
        """
        tokens = self.tokens.of_study
        while self._cursor < len(tokens) ** k:
            to_chunks_end = SWEEP_CHUNK - self._cursor % SWEEP_CHUNK
            size = int(max(min(to_chunks_end, self.account.affordable - 2), 1))
            prompts = numbered_prompts(tokens, k, self._cursor, size)
            if len(allowed := prompts[self.tokens.contain(prompts).all(1)]):
                yield allowed
            self._cursor += size
        self._cursor = 0

    def note_swept(self, k: int) -> None:
        self.swept = max(self.swept, k)

    def saved(self, lengths: Sequence[int]) -> dict[str, Any]:
        """What a later run needs beside the rows, with each length's closest prompt."""
        closest = filter(None, map(self.findings.closest, lengths))
        return {
            "closest": [
                [round(m, 6), *p.tolist()] for m, p in closest if p.ndim == 1 and m < math.inf
            ],
            "swept": max(self.swept, 0),
            "cursor": self._cursor,
            "method": deepcopy(self.notes),
        }

    def restore(self, saved: Mapping[str, Any]) -> None:
        self.notes, self._cursor = deepcopy(saved.get("method", {})), saved.get("cursor", 0)
        self.note_swept(saved.get("swept") or -1)
        for surplus, *prompt in saved.get("closest", ()):
            self.findings.note_score(np.array(prompt, np.int64), surplus)

    def _afford_replay(self) -> None:
        if not self.can_replay:
            raise BudgetSpent

    def _verdict(self, prompt: Prompt) -> Steps[Verdict]:
        return self.ask(Replay(self.evaluator.problem, prompt), len(prompt))

    def _enter(self, prompt: Prompt, verdict: Verdict) -> Steps[None]:
        if not math.isfinite(verdict.loss) or not (yield from self._admits(prompt, verdict)):
            return
        self.findings.enter(prompt, verdict, self.account.spent)
        if self.trace:
            self.trace.add_replay(len(prompt), self.account.spent, verdict.loss, verdict.margin)
        if math.isinf(self.evaluator.rounding) and self.can_replay:  # Even a miss may be wrong.
            yield from self._check_alone(Finding(prompt, verdict, self.account.spent))

    def _admits(self, prompt: Prompt, verdict: Verdict) -> Steps[bool]:
        if verdict.reached and not (yield from self.evaluator.admits(self.account, prompt)):
            self._refused.add(key_of(prompt))
        return key_of(prompt) not in self._refused

    def _check_alone(self, finding: Finding) -> Steps[bool]:
        prompt, from_batch, spent = finding
        claim = Replay(self.evaluator.problem, prompt)
        verdict = yield from self.account.decided(claim, from_batch, len(prompt))
        if not (yield from self._admits(prompt, verdict)):
            self.findings.forget(prompt)
            return False
        self.findings.enter(prompt, verdict, spent)
        return verdict.reached
