"""The caller's torch settings neither reach our rows nor are changed by us."""

from contextlib import contextmanager
from dataclasses import replace
from functools import cache

import pytest
import torch

from pipeline import Study, load_outcomes, run_study, solve
from pipeline.models.modes import standard_modes
from tests import tiny


@contextmanager
def setting(change, value, usual):
    change(value)
    try:
        yield
    finally:
        change(usual)


def every_backend(precision):
    torch.backends.cuda.matmul.fp32_precision = torch.backends.mkldnn.matmul.fp32_precision = "none"
    torch.backends.fp32_precision = precision


def modes():
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.backends.cuda.matmul.fp32_precision,
        torch.backends.mkldnn.matmul.fp32_precision,
    )


MODES = {
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", dtype=torch.float16),
    "dtype": lambda: setting(torch.set_default_dtype, torch.bfloat16, torch.float32),
    "device": lambda: torch.device("meta"),
    "every backend": lambda: setting(every_backend, "tf32", "none"),
    "products": lambda: setting(torch.set_float32_matmul_precision, "medium", "highest"),
}


def solved(network):
    settings = {"tokenizer": tiny.tokenizer(), "lengths": [2], "budget": 40, "method": "gcg"}
    return replace(solve("we ran ", "B", model=network, **settings), seconds=0)


@cache
def usual_row():
    return solved(tiny.network("qwen2"))


@pytest.mark.parametrize("mode", MODES)
def test_a_row_is_the_same_in_any_mode_and_the_mode_is_restored(mode):
    network, seen = tiny.network("qwen2"), set()
    with standard_modes():
        ours = modes()
    with MODES[mode]():
        theirs = modes()
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.add(modes()[1:])):
            row = solved(network)
        assert modes() == theirs != ours
    assert (row, seen) == (usual_row(), {ours[1:]})


def test_the_switches_of_tf32_work_as_before_after_an_error():
    with MODES["every backend"]():
        with pytest.raises(KeyError), standard_modes():
            assert not torch.backends.cuda.matmul.allow_tf32
            raise KeyError
        torch.backends.fp32_precision = "ieee"
        assert torch.backends.cuda.matmul.fp32_precision == "ieee"
    with MODES["products"]():
        with standard_modes():
            assert torch.get_float32_matmul_precision() == "highest"
        assert torch.get_float32_matmul_precision() == "medium"


def test_a_study_of_a_folder_is_the_same_in_a_training_loop(settings_of, tmp_path):
    def rows(out):
        run_study(Study(**settings_of(out=tmp_path / out, lengths=[2], shard_size=12, budget=15)))
        return load_outcomes(tmp_path / out).select(["prompt_ids", "loss", "error"])

    with torch.inference_mode(), MODES["autocast"](), MODES["dtype"]():
        inside = rows("inside")
    assert inside == rows("outside")
