"""No model runs code from the hub's kernels."""

import json
import socket

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

from pipeline import InputError, solve
from tests import tiny
from tests.models.architectures import MORE_SHAPES

kernels = pytest.importorskip("kernels", reason="An older Transformers comes without it.")


def base_loss(model, **settings):
    return solve("so ", "e", model=model, lengths=[0], **settings).base_loss


@pytest.fixture(autouse=True)
def nothing_is_fetched(monkeypatch):
    tried = []

    def fetch(*given, **_):
        tried.append(given)
        raise OSError("no network")

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", fetch)
    monkeypatch.setattr(socket, "getaddrinfo", fetch)
    monkeypatch.setattr(socket.socket, "connect", fetch)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    yield
    assert not tried


@pytest.mark.parametrize(
    "named",
    [
        {"attn_implementation": "kernels-community/flash-attn3"},
        {"attn_implementation": "flash_attention_2"},
        {"experts_implementation": "sonicmoe"},
    ],
)
def test_a_kernel_that_a_configuration_names_gives_way_to_the_stock_one(
    named, tmp_path, monkeypatch
):
    monkeypatch.setitem(tiny.SHAPES, "mixtral", MORE_SHAPES["mixtral"])
    path = tiny.save(tmp_path, "mixtral") / "config.json"
    stock = base_loss(tmp_path)
    path.write_text(json.dumps(json.loads(path.read_text()) | named))
    assert base_loss(tmp_path) == stock


def test_a_layer_that_fetches_its_own_kernel_goes_without(tmp_path, monkeypatch):
    config = AutoConfig.for_model("rwkv", vocab_size=tiny.ROWS, hidden_size=32, num_hidden_layers=2)
    for part in (AutoModelForCausalLM.from_config(config), tiny.tokenizer()):
        part.save_pretrained(tmp_path)
    for condition in ("is_ninja_available", "is_torch_cuda_available"):
        monkeypatch.setattr(modeling_rwkv, condition, lambda: True)
    assert base_loss(tmp_path) > 0


class Idle(torch.nn.Module):
    def forward(self, hidden_states):
        return hidden_states


class NoRotation(torch.nn.Module):
    def forward(self, q, k, cos, sin, unsqueeze_dim=1):
        return q, k


class Repository:
    def __init__(self, layer):
        self.load = lambda: layer


@pytest.mark.parametrize(("name", "layer"), [("RMSNorm", Idle), ("rotary_pos_emb", NoRotation)])
def test_our_copy_of_a_model_with_kernels_has_the_stock_layers(name, layer):
    network, ids, words = tiny.network("llama"), torch.tensor([[1, 2, 3]]), tiny.tokenizer()
    stock, plain = base_loss(network, tokenizer=words), network(ids).logits
    with kernels.use_kernel_mapping({name: {"cpu": Repository(layer)}}, inherit_mapping=False):
        hub_kernels.kernelize(network, mode=kernels.Mode.INFERENCE)
    swapped = network(ids).logits
    assert not torch.allclose(swapped, plain)
    assert base_loss(network, tokenizer=words) == stock
    assert network.use_kernels and torch.equal(network(ids).logits, swapped)


def test_a_model_in_memory_with_attention_from_the_hub_is_refused():
    network = tiny.network("llama")
    network.config._attn_implementation = "kernels-community/flash-attn2"
    with pytest.raises(InputError, match="use_kernels=False and attn_implementation"):
        base_loss(network, tokenizer=tiny.tokenizer())
