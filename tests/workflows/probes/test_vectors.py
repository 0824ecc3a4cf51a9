"""The probes of what vectors can reach and what layers keep."""

import numpy as np
import pytest
import torch

from pipeline.engine.embeddings import Embeddings
from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.runtime.runtime import Runtime
from pipeline.search.account import Account
from pipeline.workflows.probes import embeddings
from pipeline.workflows.probes.base import ProbeTask
from pipeline.workflows.probes.blocks import FirstBlocks
from pipeline.workflows.probes.invert import Invert
from pipeline.workflows.probes.walk import Walk
from tests import tiny

SENTENCE = "the sky is blue."
every_shape = pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama"])


def task_of(model):
    return ProbeTask(
        Runtime(model),
        model.vocabulary.encode(SENTENCE),
        np.random.default_rng(0),
        Account(),
    )


def test_embedding_statistics_equal_those_of_the_whole_matrix(probe, model, monkeypatch):
    monkeypatch.setattr(embeddings, "_ROWS_AT_ONCE", 7)
    table = model.network.get_input_embeddings().weight[: tiny.SPECIAL + 1].double()
    distances, rows = torch.cdist(table, table), probe("embeddings", model, "")
    expected = {
        "spread": table.std(0, correction=0),
        "norm": table.norm(dim=1),
        "mean_distance": distances.sum(1) / tiny.SPECIAL,
        "mean_squared_distance": distances.square().sum(1) / tiny.SPECIAL,
    }
    for column, values in expected.items():
        np.testing.assert_allclose(rows[column].dropna(), values, rtol=1e-4)
    some = probe("embeddings", model, "cab").dropna(subset="token")
    assert list(some.token) == ["a", "b", "c"]
    np.testing.assert_allclose(some.mean_distance, expected["mean_distance"][:3], rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["llama", "t5"])
def test_encode_stores_vectors_from_which_generate_writes_the_text(probe, shape):
    model = tiny.model(shape)
    rows = probe("encode", model, "the sky is very blue", vectors=2, prefixes=[1, 2], patience=4)
    assert list(rows.tokens) == [1, 2, 20]
    assert (rows.success[0], rows.success[2]) == (True, False)
    assert (rows.stopped[0], rows.stopped[2]) == ("success", "convergence")
    embed = model.network.get_input_embeddings()
    for row in rows.itertuples():
        closing = embed(torch.tensor(model.layout.closing, dtype=torch.long))
        given = torch.cat([torch.tensor(np.stack(row.prompt_embeddings)), closing])[None]
        written = model.network.generate(
            inputs_embeds=given, do_sample=False, max_new_tokens=row.tokens
        )
        assert model.vocabulary.decode(written[0, -row.tokens :]) == row.written
        assert row.success == (row.written == row.text[: row.tokens])


@every_shape
def test_the_pseudo_inverse_returns_the_tokens_of_true_embeddings(shape):
    table, tokens = Embeddings(tiny.model(shape)), torch.arange(tiny.SPECIAL)
    read = table.nearest(table.of(tokens), top=1, metric="pinv")
    assert read[:, 0].tolist() == tokens.tolist()


def blocks_that_are(function, task, **settings):
    class StandIn(FirstBlocks):
        __call__ = staticmethod(function)

    return StandIn(Invert(**settings), task)


def test_descent_recovers_a_sentence_through_an_invertible_mlp(model):
    task = task_of(model)
    task.ids = task.ids[:5]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        size, layer = 5 * task.embeddings.width, torch.nn.Linear
        mlp = torch.nn.Sequential(
            torch.nn.Flatten(0), layer(size, 4 * size), torch.nn.GELU(), layer(4 * size, 4 * size)
        )
    blocks = blocks_that_are(mlp.requires_grad_(False), task, rate=0.1)
    points = list(blocks.descend(blocks.noise(blocks.truth), 1, 100))
    first, last = (model.vocabulary.decode(blocks.read(points[at][0])[0]) for at in (0, -1))
    assert first != last == SENTENCE[:5]


def test_the_rate_falls_evenly_to_a_tenth(model):
    blocks = blocks_that_are(lambda x: x[0, :1], task_of(model), optimiser="plain", rate=1)
    points = blocks.descend(blocks.truth + 9, 1, 4)
    assert -np.diff([gap for _, gap in points]) == pytest.approx([1, 0.7, 0.4, 0.1], abs=1e-5)


@every_shape
@pytest.mark.parametrize("bos", [False, True])
def test_the_first_blocks_give_the_models_own_hidden_state_and_logits(shape, bos):
    task = task_of(tiny.model(shape, bos))
    ids = torch.tensor([[tiny.SPECIAL] * bos + task.ids])
    output = task.model.network(ids, output_hidden_states=True)
    for settings, expected in (
        (Invert(blocks=1), output.hidden_states[1]),
        (Invert(head=True), output.logits),
    ):
        blocks = FirstBlocks(settings, task)
        torch.testing.assert_close(blocks.wanted, expected[0, int(bos) :])


@pytest.mark.slow
def test_invert_recovers_a_sentence_through_one_untrained_gpt2_block(probe):
    model = tiny.model()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model.network.config.initializer_range = 0.02  # as GPT-2 starts
        network = type(model.network)(model.network.config).eval().requires_grad_(False)
    model = type(model)("untrained", "fp32", network, model.layout)
    (row,) = probe("invert", model, SENTENCE, blocks=1, steps=150).itertuples()
    assert (row.readings[0], row.tokens_recovered, len(row.readings)) == (SENTENCE, 16, 5)
    assert row.distance < row.shifted_distance
    assert row.same_next_token
    assert row.repetition == 1 - len(set(SENTENCE)) / 16
    assert probe("invert", model, SENTENCE, blocks=1, steps=1).tokens_recovered[0] < 8
    assert probe("invert", model, SENTENCE, blocks=1, steps=1, mix=0.9).tokens_recovered[0] == 16


def test_the_orthogonal_walk_keeps_the_outputs_sum_to_first_order():
    task, settings = task_of(tiny.model()), Walk(steps=3, stride=1e-4)
    task.model.network.double()
    blocks = FirstBlocks(settings, task)
    truth = blocks.truth
    *_, end = settings.orthogonal(task, blocks)
    step = end - truth
    assert step.norm(dim=1) == pytest.approx([3e-4 * task.embeddings.typical_norm] * 16, rel=1e-3)
    ours, other = (
        abs((blocks(truth + move) - blocks(truth)).sum()) for move in (step, step.flip(1))
    )
    assert ours < other / 100


def test_the_clamped_walks_corrections_keep_the_output_nearer(probe, model):
    def ratio(corrections):
        rows = probe("walk", model, SENTENCE, kind="clamped", steps=6, corrections=corrections)
        assert list(rows.step) == [1, 2, 3, 4, 5, 6]
        np.testing.assert_allclose(rows.ratio, rows.input_distance / rows.output_distance)
        assert rows.ratio.gt(0).all()
        return rows.ratio.iloc[-1]

    assert ratio(15) > 1.3 * ratio(0)


@pytest.mark.slow
@pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama", "gemma", "qwen3", "olmo2"])
def test_the_last_layer_of_the_lens_is_the_models_prediction(probe, shape):
    model = tiny.model(shape, adds_bos=True)
    rows = probe("lens", model, "the cat", prompt="so ")
    for prompted, text in ((False, "the cat"), (True, "so the cat")):
        own, ids = rows[rows.prompted == prompted], model.vocabulary.encode(text)
        odds = model.network(torch.tensor([[tiny.SPECIAL, *ids]])).logits[0, 1:].softmax(1)
        last = own.query("view == 'residual' and layer == 1")
        assert list(last.nearest_id) == odds.argmax(1).tolist()
        np.testing.assert_allclose(last.score, odds.amax(1), atol=1e-5)
        assert ("".join(last.token), last.position.max()) == (text, 6)
        ngrams = own.query("view == 'ngram'")
        assert list(ngrams.context) == list(range(1, len(ids) + 1))
        for row in ngrams.itertuples():
            kept = [tiny.SPECIAL, *ids[-int(row.context) :]]
            assert [row.nearest_id] == tiny.generated(model.network, kept, 1)
            assert (row.divergence == 0) == (row.context == len(ids))


@every_shape
def test_a_value_is_read_as_what_attention_writes_when_it_sees_that_position_alone(probe, shape):
    model, written = tiny.model(shape), []
    output = blocks_of(model.network)[1].get_submodule(
        architecture_of(model.network).attention_output
    )
    with output.register_forward_hook(lambda *call: written.append(call[2][0, 0])):
        model.network(torch.tensor([[7]]))
    table = model.network.get_input_embeddings().weight[: tiny.SPECIAL]
    cosines = torch.cosine_similarity(
        written[0] - (0 if output.bias is None else output.bias), table
    )
    (row,) = probe("lens", model, "h").query("view == 'value' and layer == 1").itertuples()
    assert (row.nearest_id, row.score) == (
        cosines.argmax(),
        pytest.approx(float(cosines.max()), abs=1e-5),
    )
