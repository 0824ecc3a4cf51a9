from functools import partial

import numpy as np
import pytest
import torch

from pipeline.models.architectures import architecture_of, blocks_of
from pipeline.workflows.probes.attention_bound import log_reach
from pipeline.workflows.probes.blocks import Heads, control_limits, heads_on, project
from tests import tiny


def normal(random, *shape):
    return torch.randn(*shape, generator=random, dtype=torch.float64)


def pull_of_control(queries, keys, values, k):
    """[rows]: |w|, from PyTorch's attention on one head with and without its first k rows."""
    attend = partial(torch.nn.functional.scaled_dot_product_attention, is_causal=True, scale=1)
    is_state = (torch.arange(keys.shape[1]) >= k).to(values)[None, :, None]
    steered, share_of_state = (attend(queries, keys, each)[:, k:] for each in (values, is_state))
    alone = attend(queries[:, k:], keys[:, k:], values[:, k:])
    return (steered / share_of_state - alone).norm(dim=2)[0]


def bound_on_pull(queries, keys, values, k):
    """[rows], for control rows no longer than the first k."""
    mask = torch.ones(keys.shape[1] - k, keys.shape[1] - k, dtype=torch.bool).tril()
    heads = Heads(queries[:, k:], keys[:, k:], values[:, k:], mask)
    longest = (each[:, :k].norm(dim=2).amax(1) for each in (keys, values))
    return log_reach(heads, k, *longest).exp()[0]


@pytest.mark.parametrize("k", [1, 2, 5])
def test_no_control_pulls_further_than_the_bound_and_the_strongest_meets_it(k):
    random = torch.Generator().manual_seed(k)
    for row in range(7):
        head = queries, keys, values = normal(random, 3, 1, k + 7, 4)
        assert (pull_of_control(*head, k) < bound_on_pull(*head, k)).all()

        # The strongest control of one row: every key along its query, and every value the same.
        keys[0, :k], values[0, :k] = 0.7 * queries[0, k + row], normal(random, 4)
        pull, bound = pull_of_control(*head, k), bound_on_pull(*head, k)
        assert float(pull[row]) == pytest.approx(float(bound[row]), rel=1e-6)
        assert (pull <= bound * (1 + 1e-6)).all()


def gentle(shape):
    """A model whose first block's scores are small enough for the bound to bite."""
    model = tiny.model(shape, adds_bos=True)
    for name, parameter in blocks_of(model.network)[0].named_parameters():
        if parameter.ndim == 2:
            parameter.mul_(0.1)
        elif "weight" in name:
            parameter.copy_(torch.linspace(0.5, 1.5, len(parameter)))
    return model


@pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama", "qwen2"])
def test_no_real_prompt_breaks_it_in_the_first_block(probe, shape):
    model, rng, text = gentle(shape), np.random.default_rng(0), "a" * 40
    network, state, seen = model.network, model.vocabulary.encode(text), []
    block = blocks_of(network)[0]
    heads = heads_on(network, (tiny.SPECIAL,), 2, state)[0]
    reach = log_reach(heads, 2, *control_limits(network, block, None))

    start = network.get_input_embeddings()(torch.tensor([[tiny.SPECIAL, 0, 0, *state]] * 50))
    start[:, 1:3] = torch.tensor(rng.standard_normal((50, 2, 32)) * 10)
    mask = torch.ones(50, 43, dtype=torch.long)
    mask[0, 1:3] = 0  # The model's own mask hides the first row's prompt.
    output = block.get_submodule(architecture_of(network).attention_output)
    with output.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        network(inputs_embeds=start, attention_mask=mask, position_ids=torch.arange(43)[None])
    hidden, *steered = seen[0][:, 3:].unflatten(2, (4, 8)).transpose(1, 2).double()
    torch.testing.assert_close(heads.outputs, hidden, atol=1e-5, rtol=1e-4)
    along = torch.nn.functional.normalize(torch.stack(steered), dim=3)
    across = hidden - (hidden * along).sum(3, keepdim=True) * along
    assert (across.norm(dim=3) <= reach.exp()).all()

    rows = probe("attention_bound", model, text, lengths=[2]).query("layer == 0")
    assert not rows.vacuous.all()
    for row in rows[~rows.vacuous].itertuples():
        at = row.head, row.position
        cosines = [torch.cosine_similarity(each[at], hidden[at], dim=0) for each in steered]
        assert 0 < np.degrees(np.arccos(float(min(cosines)))) < row.widest_turn < 90


@pytest.mark.parametrize("shape", ["gpt2", "gpt_neox", "llama"])
def test_the_limits_hold_for_any_row_that_the_norm_can_give_and_are_nearly_met(shape):
    network = gentle(shape).network
    block = blocks_of(network)[0]
    norm = block.get_submodule(architecture_of(network).attention_norm)
    rows = norm(torch.randn(2000, 32, generator=torch.Generator().manual_seed(0)))
    images = project(network, block, rows)[1:]
    for image, limit in zip(images, control_limits(network, block, None), strict=True):
        longest = image.norm(dim=2).amax(1)
        assert ((limit / 2.5 < longest) & (longest <= limit)).all()


def test_it_says_where_it_is_vacuous(probe, model):
    rows = probe("attention_bound", model, "the cat")
    assert len(rows) == 3 * 2 * 4
    assert rows.vacuous.all()
    assert rows.widest_turn.isna().all()
    assert list(rows.unconditional) == list(rows.layer == 0)
