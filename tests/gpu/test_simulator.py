"""The simulated GPU behaves as CUDA does. Where there is a real one, these check that claim."""

import copy
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import simulated_gpu
import torch

from tests.gpu.devices import stalls

pytestmark = pytest.mark.cuda
simulated_only = pytest.mark.skipif(not simulated_gpu.installed, reason="the GPU is real")


@pytest.fixture
def square():
    return torch.arange(9.0, device="cuda").view(3, 3)


REFUSED = {
    "sum": (lambda x: x + torch.ones(3), "same device"),
    "product": (lambda x: torch.ones(3, 3) @ x, "same device"),
    "cat": (lambda x: torch.cat([x, torch.ones(1, 3)]), "same device"),
    "embedding": (lambda x: torch.embedding(x, torch.tensor([0])), "same device"),
    "into a CPU scalar": (lambda x: torch.tensor(1.0).add_(x[0, 0]), "device"),
    "indexing the host": (lambda x: torch.ones(9)[x.long()], "device"),
    "numpy": (lambda x: x.numpy(), "to numpy"),
    "asarray": (lambda x: np.asarray(x), "to numpy"),
    "CPU generator": (lambda x: x.normal_(generator=torch.Generator()), "generator"),
    "GPU generator": (lambda _: torch.rand(1, generator=torch.Generator("cuda")), "generator"),
    "integer product": (lambda x: x.long() @ x.long(), "not implemented"),
    "pinning": (lambda x: x.pin_memory(), "cannot pin"),
}
ON_THE_GPU = {
    "view": lambda x: x.T[1:],
    "CPU scalar": lambda x: x * torch.tensor(2.0),
    "like": lambda x: torch.zeros_like(x),
    "new": lambda x: x.new_ones(2),
    "to a tensor": lambda x: torch.ones(1).pin_memory().to(x, non_blocking=True),
    "deep copy": lambda x: copy.deepcopy(x),
    "parameter": lambda x: copy.deepcopy(torch.nn.Parameter(x)),
    "GPU generator": lambda x: x.normal_(generator=torch.Generator("cuda")),
    "filling by a mask": lambda x: x.__setitem__(x > 1, 0) or x,
    "gradient": lambda x: torch.autograd.grad(x.requires_grad_()[1:].amax(), x)[0],
    "inference mode": torch.inference_mode()(lambda x: torch.nn.functional.linear(x, x)),
    "another thread": lambda x: ThreadPoolExecutor(1).submit(lambda: x + 1).result(),
}
STALLING = {
    "item": lambda x: x[0, 0].item(),
    "truth": lambda x: bool(x.all()),
    "tolist": lambda x: x.tolist(),
    "download": lambda x: x.cpu(),
    "upload": lambda _: torch.ones(2).cuda(),
    "from a list": lambda x: x.new_tensor([1, 2]),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 1],
    "list of indices": lambda x: x[[0, 2]],
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses_is_refused(square, name):
    attempt, message = REFUSED[name]
    with pytest.raises((RuntimeError, TypeError), match=message):
        attempt(square)


@pytest.mark.parametrize("name", ON_THE_GPU)
def test_results_stay_on_the_gpu_with_no_stall(square, name):
    with stalls() as places:
        result = ON_THE_GPU[name](square)
    assert (result.device, result.is_cuda, result.is_cpu) == (torch.device("cuda:0"), True, False)
    assert not places


@pytest.mark.parametrize("name", STALLING)
def test_a_stall_is_seen_at_its_line(square, name):
    with stalls() as places:
        STALLING[name](square)
    assert places == [f"{__file__}:{STALLING[name].__code__.co_firstlineno}"]


def test_a_transfer_copies_and_its_gradient_comes_back():
    weights = torch.ones(2, requires_grad=True)
    moved = weights.cuda()
    (3 * moved).sum().backward()
    moved.detach().zero_()
    assert weights.detach().numpy().tolist() == [1, 1]
    assert weights.grad.numpy().tolist() == [3, 3]


def test_modules_move_and_follow_the_default_device():
    with torch.device("cuda"):
        built = torch.nn.Linear(2, 2)
    assert built.weight.is_cuda and torch.nn.Linear(2, 2).to(0).weight.is_cuda
    assert built.cpu().weight.is_cpu


def test_a_product_of_halves_is_summed_in_fp32():
    ones = torch.ones(1, 4096, device="cuda", dtype=torch.float16)  # In fp16, 2048 + 1 is 2048.
    product = ones @ ones.T
    assert (product.dtype, product.item()) == (torch.float16, 4096)


@simulated_only
def test_launches_and_stalls_are_counted(square):
    launched, stalled = simulated_gpu.launches.copy(), simulated_gpu.stalls.total()
    torch.ones(3).exp()
    (square.T @ square).exp()[0].tolist()
    assert simulated_gpu.launches - launched == {"mm": 1, "exp": 1}
    assert simulated_gpu.stalls.total() - stalled == 1


@simulated_only
def test_a_queued_download_arrives_only_with_an_event_of_its_own_device():
    there = torch.ones(1, device="cuda:1")
    with pytest.raises(RuntimeError, match="cuda:1 and cuda:0"):
        there + there.to("cuda:0")
    on_host = there.to("cpu", non_blocking=True)
    torch.cuda.current_stream().record_event().synchronize()
    assert on_host.isnan()
    with torch.cuda.device(1):
        torch.cuda.current_stream().record_event().synchronize()
    assert on_host == 1


@simulated_only
def test_the_int8_quantiser_refuses_what_cuda_would_misread(square):
    quantise = pytest.importorskip("bitsandbytes").functional.int8_vectorwise_quant
    assert quantise(square.half())[0].is_cuda
    with pytest.raises(RuntimeError, match="ignores strides"):
        quantise(square.half().T)
