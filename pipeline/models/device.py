"""The device that a model runs on: copies to and from it that do not wait, and its memory."""

import platform
import subprocess
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias, TypeVar

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from pipeline.core.errors import RunError, ShortageError, gist

T = TypeVar("T")
Pending: TypeAlias = Callable[[], T]  # waits for the device, and gives the result


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    # Only a copy from pinned memory leaves the host free while the device is busy.
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def download(tensor: Tensor) -> Pending[NDArray[Any]]:
    """Queues the copy now, so that waiting for it does not wait for work that is queued later."""
    if tensor.is_cpu:
        return tensor.numpy
    on_host, arrived = tensor.to("cpu", non_blocking=True), torch.cuda.Event()
    if tensor.device.index == torch.cuda.current_device():
        arrived.record()
    else:  # A caller's model may be on any GPU.
        arrived.record(torch.cuda.current_stream(tensor.device))

    def wait() -> NDArray[Any]:
        arrived.synchronize()
        return on_host.numpy()

    return wait


def attention_for_any_shape(*, short: bool = False) -> AbstractContextManager[Any]:
    """Leaves out cuDNN's attention, which plans anew for each shape. Few batches repeat one.

    Flash attention works in tiles of 128 tokens, so on `short` rows the other is twice as quick.
    """
    fused = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION]
    return sdpa_kernel([*fused, SDPBackend.MATH], set_priority=short)


def is_out_of_memory(error: Exception) -> bool:
    # The CPU allocator and cuBLAS raise a plain RuntimeError.
    signs = ("out of memory", "can't allocate memory", "ALLOC_FAILED")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    return said or isinstance(error, torch.OutOfMemoryError)


def is_device_fault(error: BaseException) -> bool:
    """After one, the process can no longer use its GPU."""
    return isinstance(error, torch.AcceleratorError)


@contextmanager
def shortage_if_out_of_memory() -> Iterator[None]:
    """For an allocation that no smaller batch would avoid."""
    try:
        yield
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
        raise ShortageError(f"Memory ran short: {gist(error)}.") from None


def lacks_bf16(device: torch.device) -> bool:
    """As a T4 or a V100 does, on which torch emulates it."""
    return device.type == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False)


def free_bytes(device: torch.device) -> int:
    """Of a GPU, counting what torch holds and does not use."""
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def is_contended(device: torch.device) -> bool:
    """Whether other processes hold more of a GPU's memory than a CUDA context explains."""
    if device.type == "cpu":
        return False
    free, total = torch.cuda.mem_get_info(device)
    return total - free - torch.cuda.memory_reserved(device) > total / 10


def require_gpu() -> None:
    """Runs one kernel, since a GPU can be visible to a torch that was not built for it."""
    try:
        torch.ones(1, device="cuda").item()
    except (AssertionError, RuntimeError) as error:  # The first is from a torch without CUDA.
        build = f"CUDA {torch.version.cuda}" if torch.version.cuda else "the CPU alone"
        raise RunError(
            f"A worker was given a GPU and cannot use it: {gist(error)}. Its torch is "
            f"{torch.__version__}, built for {build}, and its driver is {_driver()}. Install a "
            "torch and a driver that agree, or use --gpus-per-worker 0."
        ) from None


def describe_device(device: torch.device) -> dict[str, str]:
    if device.type == "cpu":
        kind = f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
        return {"device": f"CPU ({kind})", "threads": str(torch.get_num_threads())}
    name = torch.cuda.get_device_name(device)
    return {"device": name, "driver": _driver(), "cuda": str(torch.version.cuda)}


def _driver() -> str:
    command = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(command, text=True, timeout=30).split()[0]
    except (OSError, IndexError, subprocess.SubprocessError):
        return "unknown"
