"""Hooks and wrapped forwards on a model in memory are honoured exactly, or refused."""

import json
from functools import partial
from itertools import count
from types import MethodType

import pytest
import torch
from accelerate.utils import convert_outputs_to_fp32
from peft import LoraConfig, get_peft_model
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from pipeline import InputError, Study, load_outcomes, run_study, solve
from pipeline.models.behaviour import behaviour_of
from pipeline.models.in_memory import InMemory, is_hooked
from tests import tiny
from tests.models.architectures import MORE_SHAPES
from tests.models.test_in_memory import snapshot

WORDS = tiny.tokenizer()
PUSH = torch.linspace(-2, 2, 32).roll(5)


def solved(network, **settings):
    settings = {"lengths": [2], "budget": 60, "method": "gcg"} | settings
    return solve("we ran ", "B", model=network, tokenizer=WORDS, **settings)


def pushed(_layer, _inputs, output, by=PUSH):
    return output + by.to(output.dtype)


def push_at(place):
    def hook(_layer, _inputs, output):
        output = output.clone()
        output[:, place] += PUSH
        return output

    return hook


def wrap(layer):
    plain = layer.forward
    layer.forward = lambda *given, **named: plain(*given, **named) * 3


def blunt_attention(*given, **named):
    return sdpa_attention_forward(*given, **named | {"scaling": 0.2})


def use_own_attention(body):
    AttentionInterface.register("blunt", blunt_attention)
    body.set_attn_implementation("blunt")


STEERING = {
    "block": lambda body: body.h[0].register_forward_hook(pushed),
    "linear": lambda body: body.h[1].attn.c_proj.register_forward_hook(pushed),
    "activation": lambda body: body.h[0].mlp.act.register_forward_hook(lambda *call: call[2] * 2),
    "dropout": lambda body: body.drop.register_forward_pre_hook(lambda _, given: given[0] + PUSH),
    "embeddings": lambda body: body.wte.register_forward_hook(pushed),
    "in place": lambda body: body.h[1].mlp.register_forward_hook(lambda *call: call[2].add_(PUSH)),
    "last position": lambda body: body.h[0].register_forward_hook(push_at(-1)),
    "first position": lambda body: body.h[0].register_forward_hook(push_at(0)),
    "vector with a graph": lambda body: body.h[0].register_forward_hook(
        partial(pushed, by=PUSH.clone().requires_grad_() * 2)
    ),
    "wrapped layer": lambda body: wrap(body.h[0].mlp),
    "own attention": use_own_attention,
}


@pytest.mark.parametrize("kind", STEERING)
def test_a_steered_model_is_searched_by_gradient_as_it_behaves(kind):
    network = tiny.network().requires_grad_(True)
    STEERING[kind](network.transformer)
    before = snapshot(network)
    row = solved(network)
    assert snapshot(network) == before

    def loss(model, ids):
        return -model(torch.tensor([ids])).logits[0, -1].log_softmax(0)[row.target_ids].item()

    assert row.base_loss == pytest.approx(loss(network, row.state_ids), abs=1e-4)
    assert row.base_loss != pytest.approx(loss(tiny.network(), row.state_ids), abs=1e-2)
    ids = row.prompt_ids + row.state_ids
    assert row.loss == pytest.approx(loss(network, ids), abs=1e-4)
    assert row.reached == (tiny.generated(network, ids, 1) == row.target_ids)


def mixed_precision(network):
    """As `Accelerator.prepare` leaves it."""
    network._original_forward = network.forward
    casting = torch.autocast("cpu", torch.bfloat16)(type(network).forward)
    network.forward = MethodType(convert_outputs_to_fp32(casting), network)


def compiled(layer):
    layer.forward = torch.compile(layer.forward, backend="eager")


@pytest.mark.parametrize(
    "change",
    [
        lambda net: (mixed_precision(net), compiled(net)),
        lambda net: (compiled(net), mixed_precision(net)),
        lambda net: compiled(net.transformer.h[1]),
        lambda net: net.transformer.h[0].compile(),
        lambda net: net.set_submodule("transformer.h.0", torch.compile(net.transformer.h[0])),
        lambda net: net.lm_head.register_full_backward_hook(lambda _, given, __: (-given[0],)),
        lambda net: net(torch.tensor([[1]]), output_hidden_states=True),  # This leaves hooks.
    ],
)
def test_what_training_and_compiling_leave_on_a_model_changes_no_row(change):
    network = tiny.network()
    usual = solved(network)
    change(network)
    before = snapshot(network.train())
    row = solved(network)
    assert snapshot(network) == before
    assert (row.prompt_ids, row.passes) == (usual.prompt_ids, usual.passes)
    assert row.loss == pytest.approx(usual.loss, abs=1e-5)
    assert not is_hooked(InMemory.of(network, WORDS, "it").network)


def test_a_model_that_was_made_in_inference_mode_has_gradients():
    with torch.inference_mode():
        network = tiny.network("llama")
    assert solved(network).prompt_ids == solved(tiny.network("llama")).prompt_ids


def test_a_layer_may_write_to_its_cache_and_the_callers_stays(monkeypatch):
    monkeypatch.setitem(tiny.SHAPES, "phi3", MORE_SHAPES["phi3:long"])
    network = tiny.network("phi3")
    network.model.layers[0].register_forward_hook(pushed)
    before = [each.tolist() for each in network.buffers()]
    assert solved(network).prompt_ids
    assert [each.tolist() for each in network.buffers()] == before


def hook(network, function):
    network.transformer.h[0].register_forward_hook(function)


def wrap_whole(network):
    plain = network.forward
    network.forward = lambda *given, **named: plain(*given, **named)


def cast_whole(network):
    network.forward = MethodType(torch.autocast("cpu")(type(network).forward), network)


def decay(layer, *_):
    layer.mlp.c_fc.bias.data *= 0.5


class Counting:
    calls = 0

    def __call__(self, _layer, _inputs, output):
        self.calls += 1
        return output + PUSH * self.calls


def tuned(network):
    return get_peft_model(network, LoraConfig(init_lora_weights=False, fan_in_fan_out=True))


def switch_off_merged(network):
    model = tuned(network)
    model.merge_adapter()
    model.disable_adapter_layers()
    return model


def hook_the_wrapper(network):
    (model := tuned(network)).register_forward_hook(lambda *_: None)
    return model


@pytest.mark.parametrize(
    ("change", "advice"),
    [
        (wrap_whole, "calls the original model.*del model.forward"),
        (cast_whole, "turns on autocast"),
        (lambda net: hook(net, decay), "writes to transformer.h.0.mlp.c_fc.bias"),
        (lambda net: setattr(net.transformer.wte, "max_norm", 0.1), "writes to transformer.wte"),
        (switch_off_merged, "unmerge_adapter"),
        (hook_the_wrapper, "Put the hook on a layer"),
        (lambda net: hook(net, Counting()), "keep no count"),
        (lambda net: hook(net, lambda *c, n=count(): c[2] + next(n) * PUSH), "keep no count"),  # noqa: B008
        (lambda net: hook(net, lambda *c: c[2] + PUSH * (c[0] in net.transformer.h)), "look up"),
        (lambda net: hook(net, lambda *c: {net.transformer.h[0]: c[2]}[c[0]]), "look up"),
        (lambda net: wrap(net.train().transformer.h[0].mlp), r"Call model.eval\(\)"),
    ],
)
def test_what_a_copy_cannot_honour_is_refused_and_the_weights_stay(change, advice):
    network = tiny.network()
    network = change(network) or network
    before = snapshot(network)[:3]
    with pytest.raises(InputError, match=advice):
        solved(network)
    assert snapshot(network)[:3] == before


@pytest.fixture
def study(settings_of):
    def run(network, **changes):
        settings = settings_of(models=[network], shard_size=12, lengths=[1], budget=12)
        return run_study(Study(**settings | changes, tokenizer=WORDS)).out

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_study_resumes_only_while_the_model_behaves_as_it_did(study, dtype):
    network = tiny.network("llama").to(dtype)
    layer = network.model.layers[1]
    with layer.register_forward_hook(pushed):
        rows = load_outcomes(study(network))
        with layer.register_forward_hook(lambda *_: None):  # It only looks on.
            assert load_outcomes(study(network)) == rows

        def on_decoding(_layer, _inputs, output):
            return output * 0 if output.shape[1] == 1 else output

        for further in (partial(pushed, by=PUSH / 50), on_decoding):
            with layer.register_forward_hook(further), pytest.raises(InputError, match="a hook"):
                study(network)
        activation, layer.mlp.act_fn = layer.mlp.act_fn, torch.nn.ReLU()
        with pytest.raises(InputError, match="other logits from the same weights"):
            study(network)
        layer.mlp.act_fn = activation
    with pytest.raises(InputError, match="other logits from the same weights"):
        study(network)


def test_a_study_that_recorded_no_behaviour_resumes_without_hooks(study, tmp_path):
    network, path = tiny.network(), tmp_path / "out" / "study.json"
    study(network)
    manifest = json.loads(path.read_text())
    del manifest["arms"][0]["behaviour"]
    path.write_text(json.dumps(manifest))
    with network.lm_head.register_forward_hook(lambda *call: -call[2]):  # noqa: SIM117
        with pytest.raises(InputError, match="earlier release recorded none"):
            study(network)
    assert set(load_outcomes(study(network, lengths=[1, 2]))["k"].to_pylist()) == {0, 1, 2}


@pytest.mark.parametrize("shape", ["gpt2", "gemma", "opt", "t5"])
def test_behaviour_does_not_depend_on_rounding(shape):
    network = (tiny.t5_network() if shape == "t5" else tiny.network(shape)).bfloat16()
    ours, exact = behaviour_of(network), behaviour_of(network.double())
    assert ours["logits"] == pytest.approx(exact["logits"], abs=ours["rounding"])
    assert ours["rounding"] < 0.02 * torch.tensor(ours["logits"]).std()


def test_a_hook_beyond_the_checks_sample_gives_no_false_success(study):
    network, pairs = tiny.network(), []
    hook(network, push_at(slice(20, None)))  # Decoding shows it only position 0.
    for letter in "abcdef":
        ids = WORDS.encode(state := "the cat and a dog ran so " + letter)
        for _ in range(3):
            ids.append(int(network(torch.tensor([ids])).logits[0, -1, : tiny.SPECIAL].argmax()))
        pairs.append({"state": state, "target": WORDS.decode(ids[-3:])})
    for row in load_outcomes(study(network, pairs=pairs, budget=30)).to_pylist():
        written = tiny.generated(network, (row["prompt_ids"] or []) + row["state_ids"], 3)
        assert row["reached"] <= (written == row["target_ids"])
