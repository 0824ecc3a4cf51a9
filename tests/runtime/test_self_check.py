"""What is measured of a model as it is loaded."""

import numpy as np
import pytest
import torch

from pipeline import InputError
from pipeline.engine import kernels
from pipeline.engine.padded import PaddedForward
from pipeline.engine.requests import Score
from pipeline.goals.problem import Problem
from pipeline.models.model import Model
from pipeline.runtime import self_check
from pipeline.runtime.runtime import Runtime
from pipeline.verifier.verdict import Replay
from tests import tiny


def with_large_logits(precision, dtype, shift):
    """As in Pythia, all logits are shifted alike, which changes nothing but their last digit."""
    network = tiny.network("llama")
    network.lm_head.bias = torch.nn.Parameter(torch.full((tiny.ROWS,), shift), requires_grad=False)
    return Model("shifted", precision, network.to(dtype), tiny.layout(tiny.tokenizer()))


@pytest.mark.parametrize(
    ("precision", "dtype", "shift"),
    [("fp32", torch.float32, 1e5), ("fp16", torch.half, 0.0), ("bf16", torch.bfloat16, 600.0)],
)
def test_the_rounding_bounds_what_batches_do_to_other_sequences(precision, dtype, shift):
    model = with_large_logits(precision, dtype, shift)
    runtime, problem = Runtime(model), Problem((), (9, 8, 7, 6, 5, 4, 3), (2,))
    prompts = np.random.default_rng(1).integers(tiny.SPECIAL, size=(24, 5))
    scored, *batched = tiny.answers(
        runtime, [Score(problem, prompts), *(Replay(problem, each) for each in prompts)]
    )
    alone = np.array([tiny.replay(model, problem, each).margin for each in prompts])
    moved = np.abs([scored.answer.margin - alone, [r.answer.margin for r in batched] - alone]).max()
    last_digit = torch.finfo(dtype).eps * max(shift, 8)
    assert (
        max(moved, last_digit / 2)
        <= runtime.rounding(problem)
        <= (256 if precision == "fp32" else 32) * last_digit
    )


def test_ties_are_counted():
    assert not Runtime(with_large_logits("fp16", torch.half, 0.0)).checked.spoils_choices
    assert Runtime(with_large_logits("fp16", torch.half, 1500.0)).checked.spoils_choices


class NoBackward(torch.nn.Module):
    """As an activation from a kernel that has only a forward. The skip connection hides it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, rows):
        return self.layer(rows).detach()


def test_a_stock_layer_with_no_backward_cannot_pass():
    model = tiny.model("gpt_neox")
    mlp = model.network.gpt_neox.layers[0].mlp
    mlp.act = NoBackward(mlp.act)
    with pytest.raises(InputError, match=r"gives no gradient.*NoBackward has no backward"):
        tiny.search(model, [("ab", "qjq")], "gcg")


def test_a_fast_forward_with_another_gradient_is_not_used(monkeypatch):
    faster = kernels._faster

    def without_backward(layer):
        replaced = faster(layer)
        return NoBackward(replaced) if isinstance(replaced, torch.nn.GELU) else replaced

    monkeypatch.setattr(kernels, "_faster", without_backward)
    checked = Runtime(tiny.model()).checked
    assert type(checked.forward) is PaddedForward and "its gradient differs" in checked.warning


def test_in_one_round_each_candidate_gets_the_forward_that_it_asked_for(monkeypatch):
    monkeypatch.setattr(self_check, "gains_from_bf16", lambda _: True)
    runtime, problem = Runtime(tiny.model("llama")), Problem((), (3, 4), (5,))
    asked = [Score(problem, np.arange(24).reshape(8, 3), screening=each) for each in (True, False)]
    rough, exact = (reply.answer.margin for reply in tiny.answers(runtime, asked))
    for request, margins in zip(asked, (rough, exact), strict=True):
        np.testing.assert_array_equal(tiny.answers(runtime, [request])[0].answer.margin, margins)
    assert 0 < np.abs(rough - exact).max() < 0.3
