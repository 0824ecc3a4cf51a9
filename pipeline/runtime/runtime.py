"""A loaded model with all that answers requests about it: the engine, the verifier, a scheduler."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from pipeline.core.errors import InputError
from pipeline.engine.batcher import TOKENS_PER_READ, USUAL_BATCH_TOKENS, Batcher
from pipeline.engine.forward import Forward, choose_forward, plain_forward
from pipeline.engine.opening import scorer_for
from pipeline.engine.requests import Compute, Gradient, Predict, Reply, Score, Steps, is_tokens
from pipeline.engine.rows import compute
from pipeline.engine.scheduler import Scheduler
from pipeline.engine.scorer import Scorer
from pipeline.models.device import Pending, download
from pipeline.models.model import Model
from pipeline.models.modes import standard_modes
from pipeline.runtime.self_check import check_model, pads_on_the_left
from pipeline.verifier.replay import Replay, Write, replay_alone, replay_batch, write_batch
from pipeline.verifier.verdict import Verdict

_BATCHES_A_ROUND = 4  # that the live searches should fill
_KEPT = 4  # what a token weighs in a batch while every layer keeps its key and value
# A few minutes' arithmetic, on a CPU worker and on a GPU.
_OPERATIONS_IN_MINUTES = {False: 3e13, True: 3e16}


def passes_in_minutes(parameters: int, tokens: float, on_gpu: bool) -> float:
    """About how many a worker can afford to lose."""
    return _OPERATIONS_IN_MINUTES[on_gpu] / (2 * parameters * tokens)


class Runtime:
    def __init__(
        self,
        model: Model,
        batch_tokens: int | None = None,
        *,
        overlap: bool | None = None,
        forward: Forward | None = None,
    ) -> None:
        """With `overlap`, the default on a GPU, the host prepares one batch while the device runs
        another, and shards share batches. Without it a shard's arithmetic depends on it alone.
        """
        self.model = model
        self.overlap = model.device.type == "cuda" if overlap is None else overlap
        chosen = forward or choose_forward(model)
        self.traits = check_model(model, chosen)
        tokens = batch_tokens or USUAL_BATCH_TOKENS[model.device.type]
        if self.traits.batches:
            self.scorer = scorer_for(model, chosen, tokens)
        else:
            self.scorer = Scorer(model, forward or plain_forward(model), 1)
        self.embeddings = self.scorer.embeddings
        self._replaying = Batcher(model, tokens if self.traits.batches else 1)
        self._replaying_alone = Batcher(model, 1)
        computing = partial(compute, device=model.device, batcher=Batcher(model, tokens))
        self.scheduler = Scheduler(
            # In the order of one step of gradient search, which then takes a single round.
            {Predict: self._predict, Gradient: self._differentiate, Score: self.scorer.score},
            {Replay: self._replay, Write: self._write, Compute: computing},
            capacity=_BATCHES_A_ROUND * tokens,
            lanes=2 if self.overlap else 1,
        )

    def passes_to_save_after(self, tokens: int) -> float:
        """For sequences of so many tokens."""
        return passes_in_minutes(self.model.parameters, tokens, self.model.device.type == "cuda")

    @standard_modes()
    def run(self, steps: Steps[Any]) -> Any:
        return self.scheduler.run(steps)

    def _predict(self, requests: Sequence[Predict]) -> Pending[list[Reply]]:
        self._check_vectors(requests)
        return self.scorer.predict(requests)

    def _differentiate(self, requests: Sequence[Gradient]) -> Pending[list[Reply]]:
        self._check_vectors(requests)
        if fault := self.traits.gradient_fault:
            raise InputError(
                f"{self.model.name} gives no gradient in {self.model.precision}: {fault}. Use "
                "another precision, or a method that needs none: random, greedy or exhaustive."
            )
        return self.scorer.differentiate(requests)

    def _replay(self, requests: Sequence[Replay]) -> Pending[list[Reply]]:
        self._check_vectors(requests)
        lengths = np.array([r.problem.passes * r.problem.longest(len(r.prompt)) for r in requests])
        lengths += [len(each.problem.goal.others) for each in requests]
        order = lengths.argsort(kind="stable")
        is_alone = np.array([requests[index].alone for index in order])
        alone, batched = order[is_alone], order[~is_alone]

        def replay_one(rows: slice) -> Verdict:
            return replay_alone(self.model, requests[alone[rows.start]])

        def replay_many(rows: slice) -> Pending[list[Verdict]]:
            return replay_batch(self.model, [requests[index] for index in batched[rows]])

        verdicts = self._replaying_alone.map(replay_one, lengths[alone])
        # The stock forward may give logits at every position.
        waits = self._replaying.map(replay_many, lengths[batched] * (1 + TOKENS_PER_READ))

        def collect() -> list[Reply]:
            every = [*verdicts, *(verdict for wait in waits for verdict in wait())]
            found = dict(zip([*alone.tolist(), *batched.tolist()], every, strict=True))
            costs = zip((each.problem.passes for each in requests), lengths.tolist(), strict=True)
            return [Reply(found[index], *cost) for index, cost in enumerate(costs)]

        return collect

    def _write(self, requests: Sequence[Write]) -> Pending[list[Reply]]:
        problems, alike = [each.problem for each in requests], defaultdict(list)
        lengths = np.array([problem.length(1) for problem in problems])
        for index in lengths.argsort(kind="stable").tolist():
            problem, length = problems[index], 0 if self._pads_on_the_left else lengths[index]
            alike[len(problem.target), len(problem.decoder_prefix), length].append(index)

        def write(indices: list[int], rows: slice) -> tuple[list[int], Pending[Any]]:
            written, _ = write_batch(self.model, [problems[index] for index in indices[rows]])
            return indices[rows], download(written)

        batches = [
            batch
            for indices in alike.values()
            for batch in self._replaying.map(partial(write, indices), _KEPT * lengths[indices])
        ]

        def collect() -> list[Reply]:
            found = {i: row for own, wait in batches for i, row in zip(own, wait(), strict=True)}
            return [Reply(found[i].tolist(), 1, size) for i, size in enumerate(lengths.tolist())]

        return collect

    @cached_property
    def _pads_on_the_left(self) -> bool:
        return self.traits.batches and pads_on_the_left(self.model)

    def _check_vectors(self, requests: Sequence[Gradient | Predict | Replay]) -> None:
        fault = self.traits.vectors_fault
        if fault and not all(is_tokens(request.prompt) for request in requests):
            raise InputError(
                f"{self.model.name} cannot take a soft prompt: {fault}. Use a method that searches "
                "among tokens, such as auto."
            )
