from collections import Counter
from dataclasses import dataclass, replace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from pipeline.engine.requests import Parallel, Reply
from pipeline.engine.scheduler import Scheduler
from pipeline.methods.registry import METHODS
from pipeline.runtime.runtime import Runtime
from pipeline.runtime.self_check import SelfCheck
from tests import tiny
from tests.spy import PassCounter

PAIRS = [("ab" + "c" * n, "z") for n in range(12)]


def count_forwards(batch_tokens, **options):
    model = tiny.model()
    counter = PassCounter(model, batch_tokens=batch_tokens, **options)
    return tiny.search(model, PAIRS, "gcg", counter, budget=40), counter.forwards


@pytest.mark.slow
def test_pairs_share_forwards_and_their_outcomes_depend_on_it_only_by_rounding():
    (together, few), (in_turn, many) = count_forwards(4096), count_forwards(64)
    overlapping, _ = count_forwards(256, overlap=True)
    assert few < many / 5
    inexact = dict.fromkeys(("seconds", "margin", "loss", "base_loss", "prompt_perplexity"))
    for ours, *others in zip(together, in_turn, overlapping, strict=True):
        for theirs in others:
            assert replace(ours, **inexact) == replace(theirs, **inexact)
            assert ours.margin == pytest.approx(theirs.margin, abs=1e-4)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, _types, arguments=(), options=None):
        self.counts[str(operation)] += 1
        return operation(*arguments, **options or {})


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in METHODS if name != "paper"])
def test_more_pairs_cost_no_more_torch_operations_and_nothing_waits_for_a_number(model, name):
    """With hopeless targets, every pair takes much the same steps."""
    runtime, totals = Runtime(model, 10**6), []
    tiny.search(model, [("a", "qjqjqj")], name, runtime, lengths=[2], budget=10)  # fills caches
    for size in (3, 20):
        pairs = [(a + "bc", "qjqjqj") for a in tiny.LETTERS[:size]]
        with Operations() as seen:
            tiny.search(model, pairs, name, runtime, lengths=[2], budget=16)
        totals.append(seen.counts.total())
    assert totals[1] < 1.5 * totals[0]
    with Operations() as unprompted:  # `generate` waits for each token of the shard's base outputs.
        tiny.search(model, pairs, name, runtime, lengths=[0], budget=16)
    waits = [each.counts["aten._local_scalar_dense.default"] for each in (seen, unprompted)]
    # The stock forward of the verifier reads its mask, once in a batch.
    assert waits[0] - waits[1] <= 2


@dataclass
class Ping:
    name: str


def test_the_host_works_for_one_lane_while_the_device_works_for_the_other():
    events = []

    def service(requests):
        events.append(f"start {requests[0].name}")
        return lambda: events.append(f"wait {requests[0].name}") or [Reply(None, 1, 1)]

    def search(name):
        for _ in range(3):
            yield Ping(name)

    def shard():
        yield Parallel([search("a"), search("b")], [1, 1])

    Scheduler({Ping: service}, {}, capacity=2, lanes=2).run(shard())
    assert len(events) == 12
    for index, event in enumerate(events[:-1]):
        in_flight = Counter(each.split()[0] for each in events[:index])
        assert event.startswith("start") or in_flight["start"] - in_flight["wait"] == 2, events


def served_in(searches, capacity):
    served = []

    def service(requests):
        served.append([each.name for each in requests])
        return lambda: [Reply(None, 1, 1) for _ in requests]

    def shard():
        yield Parallel([(request for request in each) for each, _ in searches], loads)

    loads, services = [load for _, load in searches], {Ping: service}
    scheduler = Scheduler(services, {}, capacity, lanes=2)
    scheduler.run(shard())
    assert [lane.load for lane in scheduler._lanes] == [0, 0]
    return served


def test_the_last_few_searches_share_one_lane():
    searches = ([Ping("a")] * 9, 1), ([Ping("large")], 49), ([Ping("b")] * 9, 1)
    served = served_in(searches, 100)
    assert served[:2] == [["a", "large"], ["b"]]
    assert ["a", "b"] in served or ["b", "a"] in served
    assert len(served) <= 12


def test_a_fault_in_the_engine_costs_only_the_pair_that_meets_it(model):
    forward, poison = SelfCheck(model).forward, model.vocabulary.encode("AB")

    def broken(batch, vectors):
        if (batch.ids[:, -2:] == poison).all(1).any():
            raise RuntimeError("shapes differ")
        return forward(batch, vectors)

    pairs = [("so AB", "q"), ("so BA", "q")]
    runtime = Runtime(model, forward=broken)
    rows = tiny.search(model, pairs, "random", runtime, lengths=[2], budget=20)
    assert [row.status == "error" for row in rows] == [False, True, False, False]
    assert "RuntimeError" in rows[1].error and "shapes differ" in rows[1].error


def test_attention_is_never_left_to_cudnn_in_a_batch():
    model, seen = tiny.model("opt:350m"), set()
    runtime = Runtime(model)
    model.network.model.decoder.layers[0].register_forward_pre_hook(
        lambda *_: seen.add(torch.backends.cuda.cudnn_sdp_enabled())
    )
    tiny.search(model, PAIRS, "auto", runtime, budget=30)
    assert seen == {False}
    assert torch.backends.cuda.cudnn_sdp_enabled()
