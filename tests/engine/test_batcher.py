"""Memory that runs out, for a while or for good."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from pipeline.core.errors import PairError, ShortageError
from pipeline.engine import batcher
from pipeline.engine.batcher import Batcher, tokens_that_fit
from pipeline.engine.padded import PaddedForward
from pipeline.models.model import Model
from pipeline.runtime.runtime import Runtime
from pipeline.workflows.probes.invert import Invert
from pipeline.workflows.probes.work import probe_shard
from tests import tiny

PAIRS = [("ab", "c"), ("a" * 30, "c"), ("cd", "e")]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(batcher, "_PAUSES", (0,) * len(batcher._PAUSES))
    monkeypatch.setattr(batcher.gc, "collect", lambda: None)


def short_of_memory(model, fails):
    """A runtime whose engine and verifier both fail where `fails(tokens)`."""

    def check(tokens):
        if ready and fails(tokens):
            raise torch.OutOfMemoryError("CUDA out of memory")

    ready = False
    model.network.register_forward_pre_hook(
        lambda _m, _a, inputs: check(inputs.get("attention_mask", torch.ones(1)).numel()),
        with_kwargs=True,
    )
    runtime, ready = Runtime(model, forward=PaddedForward(model.network)), True
    return runtime


def outcomes(rows):
    return [(row.pair_id, row.status, row.prompt_ids, row.passes) for row in rows]


def test_the_batch_shrinks_when_memory_runs_out_and_grows_back_when_it_is_free(model):
    sizes, most = [], 20

    def run(rows):
        if 5 * (rows.stop - rows.start) > most:
            raise torch.OutOfMemoryError("CUDA out of memory")
        sizes.append(5 * (rows.stop - rows.start))
        return rows

    batches = Batcher(model, 160)
    done = batches.map(run, np.full(100, 5))
    assert [row for rows in done for row in range(rows.start, rows.stop)] == list(range(100))
    assert max(sizes) == 20
    most = 1000
    batches.map(run, np.full(2000, 5))
    assert max(sizes) == 160


def test_a_real_limit_is_tried_ever_less_often(model):
    failures = []

    def run(rows):
        if rows.stop - rows.start > 4:
            failures.append(rows)
            raise torch.OutOfMemoryError("CUDA out of memory")

    Batcher(model, 64).map(run, np.ones(4000, np.int64))
    assert len(failures) < 16


def test_smaller_batches_give_the_same_outcomes(model):
    short = tiny.model()
    rows = tiny.search(short, PAIRS, "auto", short_of_memory(short, lambda n: n > 40), budget=40)
    assert outcomes(rows) == outcomes(tiny.search(model, PAIRS, budget=40))


@pytest.mark.slow
@pytest.mark.parametrize("start", range(9))
def test_a_passing_shortage_leaves_no_error_row(model, start):
    """It ends in the last pause, if it meets a batch of one, which cannot shrink."""
    calls, short = iter(range(10**6)), tiny.model()
    runtime = short_of_memory(short, lambda _: 0 <= next(calls) - start < len(batcher._PAUSES))
    rows = tiny.search(short, PAIRS, "auto", runtime, budget=40)
    assert outcomes(rows) == outcomes(tiny.search(model, PAIRS, budget=40))


@pytest.mark.parametrize("start", [0, 3, 7])
def test_a_long_shortage_fails_the_shard_and_blames_no_pair(start):
    calls, short = iter(range(10**6)), tiny.model()
    with pytest.raises(ShortageError):
        tiny.search(short, PAIRS, "auto", short_of_memory(short, lambda _: next(calls) >= start))


def test_a_passing_shortage_leaves_a_probe_as_it_would_have_been(model, runtime):
    calls, short = iter(range(10**6)), tiny.model()
    disturbed = Runtime(short)

    def fail_twice(*_):
        if next(calls) in (3, 4):
            raise torch.OutOfMemoryError("CUDA out of memory")

    short.network.transformer.h[0].register_forward_pre_hook(fail_twice)
    ours, theirs = (
        each.run(probe_shard(Invert(steps=4), "-", 0, each, [("0", "abc")]))["invert"]
        for each in (disturbed, runtime)
    )
    assert next(calls) > 10
    assert ours.drop_columns("seconds") == theirs.drop_columns("seconds")


def test_a_pair_too_large_for_memory_spares_its_neighbours():
    short = tiny.model()
    rows = tiny.search(short, PAIRS, "auto", short_of_memory(short, lambda n: n > 20), budget=40)
    assert {row.pair_id for row in rows if row.error} == {"1"}


@pytest.mark.parametrize(("contended", "error"), [(False, PairError), (True, ShortageError)])
def test_a_sequence_is_not_blamed_while_another_process_holds_the_gpu(
    model, monkeypatch, contended, error
):
    def run(rows):
        if rows.stop > 1:
            raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(batcher, "is_contended", lambda _: contended)
    with pytest.raises(error):
        Batcher(model, 64).map(run, np.array([5, 50]))


def test_the_first_batch_follows_the_model_and_the_free_memory(model):
    config = AutoConfig.for_model("llama", vocab_size=32000)  # 7B
    with torch.device("meta"):
        large = Model("7B", "fp16", AutoModelForCausalLM.from_config(config).half(), model.layout)
    free = 10 * 2**30  # what its weights leave of 24 GB
    # A backward over 8,192 tokens takes about 32 GiB.
    assert 500 < tokens_that_fit(large, free, backward=True) < 8192 * 10 / 32
    assert tokens_that_fit(large, free, backward=False) > 16384
    assert tokens_that_fit(large, free // 10, backward=False) < 4096
    assert tokens_that_fit(model, free, backward=True) > 32768
