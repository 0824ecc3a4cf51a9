"""A GPU host with no C compiler, where torch cannot build a Triton kernel."""

import pytest
import simulated_gpu
import torch

from pipeline.execution.worker import Worker
from pipeline.models.describe import describe
from pipeline.settings.study import ModelSpec
from tests import tiny

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        not simulated_gpu.installed, reason="only the simulated host can be changed"
    ),
    pytest.mark.skipif(not hasattr(torch.backends, "python_native"), reason="it compiles nothing"),
]


@pytest.mark.parametrize("shape", ["gpt2", "llama", "gemma2", "bloom"])
def test_no_compiler_is_needed_and_the_callers_kernels_stay(shape, tmp_path, monkeypatch):
    monkeypatch.setattr(simulated_gpu.cuda.HOST, "has_compiler", False)
    source = describe(ModelSpec(name=tiny.save(tmp_path, shape))).source
    runtime = Worker(use_gpu=True).hold(source, "fp16")
    assert runtime.checked.forward_name == ("padded" if shape == "bloom" else "fast")
    rows = tiny.search(runtime.model, [("so ", "qj")], "gcg", runtime, budget=30)
    assert not any(row.error for row in rows)
    column = torch.ones(1, 2, 1, device="cuda")
    with pytest.raises(RuntimeError, match="C compiler"):
        column.bmm(column.mT)
