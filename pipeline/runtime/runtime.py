"""A loaded model with all that answers requests about it: the engine, the verifier, a scheduler."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from pipeline.core.errors import InputError
from pipeline.core.records import NO_PROMPT
from pipeline.engine.attention_table import AttentionTable, TableBuilder, contexts_of
from pipeline.engine.batcher import TOKENS_PER_READ, USUAL_BATCH_TOKENS, Batcher
from pipeline.engine.kernels import guiding_type
from pipeline.engine.merging import compute, in_batches, in_groups
from pipeline.engine.packed import PackedForward
from pipeline.engine.padded import Forward
from pipeline.engine.requests import Compute, Gradient, Predict, Reply, Score, Steps, is_tokens
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.scorer import Scorer
from pipeline.goals.problem import Problem
from pipeline.models.device import Pending, download, shortage_if_out_of_memory
from pipeline.models.in_memory import is_hooked
from pipeline.models.model import Model
from pipeline.models.modes import standard_modes
from pipeline.runtime.self_check import SelfCheck
from pipeline.runtime.table_cache import CachedTable
from pipeline.verifier.replay import (
    generated_logits,
    passes_of,
    replay_alone,
    replay_batch,
    write_batch,
)
from pipeline.verifier.verdict import Expect, Replay, Verdict, Write

_BATCHES_A_ROUND = 4  # that the live searches should fill
_KEPT = 4  # what a token weighs in a batch while every layer keeps its key and value


class Runtime:
    def __init__(
        self,
        model: Model,
        batch_tokens: int | None = None,
        *,
        overlap: bool | None = None,
        forward: Forward | None = None,
        identity: object = None,
    ) -> None:
        """With `overlap`, the default on a GPU, the host prepares one batch while the device runs
        another, and shards share batches. Without it a shard's arithmetic depends on it alone.

        The attention table is cached under the `identity` of a stored model on its device.
        """
        self.model = model
        self.overlap = model.device.type == "cuda" if overlap is None else overlap
        self.checked = checked = SelfCheck(model, forward)
        self.lone_checks = 0
        # A caller's hook may act at positions that the self-check's short sequences lack.
        self._may_look_ahead = not checked.batches or is_hooked(model.network)
        tokens = batch_tokens or USUAL_BATCH_TOKENS[model.device.type]
        in_a_batch = tokens if checked.batches else 1
        self.scorer = Scorer(model, checked.forward, in_a_batch, lambda: checked.screening)
        self.embeddings = self.scorer.embeddings
        self._identity, self._batch_tokens = identity, tokens
        self._table: AttentionTable | None = None
        self._building: Generator[float, None, None] | None = None
        self._replaying, self._replaying_alone = Batcher(model, in_a_batch), Batcher(model, 1)
        fitting = Batcher(model, tokens)
        computing = partial(compute, device=model.device, batcher=fitting)
        self.scheduler = Scheduler(
            # In the order of one step of gradient search, which then takes a single round.
            {Predict: self._predict, Gradient: self._differentiate, Score: self.scorer.score},
            {Replay: self._replay, Write: self._write, Expect: self._expect, Compute: computing},
            capacity=_BATCHES_A_ROUND * fitting.tokens,
            lanes=2 if self.overlap else 1,
        )

    @property
    def table(self) -> AttentionTable | None:
        """Built on first use. None if the model cannot give one."""
        while self.build_table() is not None:
            pass
        return self._table

    def build_table(self) -> float | None:
        """Builds some more of it, and gives the share that is done, or None once all is."""
        if self._table or not isinstance(self.checked.forward, PackedForward):
            return None
        building, self._building = self._building or self._build_table(), None
        with shortage_if_out_of_memory():
            share = next(building, None)
        self._building = building  # After an error, the next call begins again.
        return share

    def _build_table(self) -> Generator[float, None, None]:
        model, forward = self.model, self.checked.screening
        assert isinstance(forward, PackedForward)
        shape = contexts_of(model.layout), guiding_type(model.device), self._batch_tokens
        cached = CachedTable(self._identity, *shape) if self._identity else None
        if not (tensors := cached.load() if cached else None):
            tensors = yield from TableBuilder(model, forward, self._batch_tokens).build()
            if cached:
                cached.save(tensors)
        self._table = AttentionTable(model, **tensors)

    def rounding(self, problem: Problem) -> float:
        """How far a batch's margin for this problem may be from that of `generate`."""
        if self._may_look_ahead and problem.steps > 1:
            return math.inf  # A batch shows the model the whole answer, and this one may look.
        return problem.goal.rounding(self.checked.rounding, problem.answers)

    @standard_modes()
    def run(self, steps: Steps[Any]) -> Any:
        return self.scheduler.run(steps)

    def _predict(self, requests: Sequence[Predict]) -> Pending[list[Reply]]:
        self._check_vectors(requests)
        return self.scorer.predict(requests)

    def _differentiate(self, requests: Sequence[Gradient]) -> Pending[list[Reply]]:
        self._check_vectors(requests)
        if fault := self.checked.gradient_fault:
            raise InputError(
                f"{self.model.name} gives no gradient in {self.model.precision}: {fault}. Use "
                "another precision, or a method that needs none: random, greedy or exhaustive."
            )
        return self.scorer.differentiate(requests)

    def _replay(self, requests: Sequence[Replay]) -> Pending[list[Reply]]:
        def one(claims: list[Replay]) -> Pending[list[Verdict]]:
            wait = replay_alone(self.model, *claims)
            self.lone_checks += 1
            return lambda: [wait()]

        def serve(_: object, claims: list[Replay]) -> Pending[list[Verdict]]:
            # The stock forward may give logits at every position.
            weights = [_tokens(each) * (1 + TOKENS_PER_READ) for each in claims]
            if claims[0].alone:
                return in_batches(self._replaying_alone, claims, weights, one)
            return in_batches(self._replaying, claims, weights, partial(replay_batch, self.model))

        def alike(claim: Replay) -> tuple[object, ...]:
            problem = claim.problem
            if claim.alone or not problem.goal.horizon_places:
                return (claim.alone,)
            padding = self.checked.pads_on_the_left or problem.length(len(claim.prompt)) - len(
                problem.target
            )
            return problem.steps, len(problem.decoder_prefix), padding

        def reply(claim: Replay, verdict: Verdict) -> Reply:
            is_sure = claim.alone or min(abs(verdict.surplus), verdict.leeway) > self.rounding(
                claim.problem
            )
            return Reply(
                replace(verdict, narrow=not is_sure), passes_of(self.model, claim), _tokens(claim)
            )

        self._check_vectors(requests)
        wait = in_groups(requests, map(alike, requests), serve)
        return lambda: list(map(reply, requests, wait()))

    def _write(self, requests: Sequence[Write]) -> Pending[list[Reply]]:
        def write(problems: list[Problem]) -> Pending[list[Reply]]:
            wait = download(write_batch(self.model, problems)[0])
            sizes = [problem.length(1) for problem in problems]
            return lambda: [Reply(ids, 1, n) for ids, n in zip(wait().tolist(), sizes, strict=True)]

        def serve(_: object, alike: list[Problem]) -> Pending[list[Reply]]:
            return in_batches(self._replaying, alike, [_KEPT * p.length(1) for p in alike], write)

        problems, pads = [each.problem for each in requests], self.checked.pads_on_the_left
        keys = ((len(p.target), len(p.decoder_prefix), pads or p.length(1)) for p in problems)
        return in_groups(problems, keys, serve)

    def _expect(self, requests: Sequence[Expect]) -> Pending[list[Reply]]:
        def one(problems: list[Problem]) -> Pending[list[Reply]]:
            wait = download(generated_logits(self.model, Replay(problems[0], NO_PROMPT))[0].float())
            return lambda: [Reply(wait(), 1, problems[0].length(1))]

        problems = [each.problem for each in requests]
        return in_batches(self._replaying_alone, problems, [p.length(1) for p in problems], one)

    def _check_vectors(self, requests: Sequence[Gradient | Predict | Replay]) -> None:
        are_tokens = all(is_tokens(request.prompt) for request in requests)
        if not are_tokens and (fault := self.checked.vectors_fault):
            raise InputError(
                f"{self.model.name} cannot take a soft prompt: {fault}. Use a method that searches "
                "among tokens, such as auto."
            )


def _tokens(claim: Replay) -> int:
    problem = claim.problem
    return problem.passes * problem.longest(len(claim.prompt)) + len(problem.others)
