"""The devices' state, and the parts of `torch.cuda` that read and change it."""

import os
import sys
import threading
import warnings
from collections import defaultdict, deque
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import SimpleNamespace

import torch

from simulated_gpu import stalls

CPU = torch.device("cpu")
_DEVICES = [torch.device("cuda", index) for index in range(2)]
# A test may change these. A T4 has a `major` of 7.
CARD = SimpleNamespace(name="Simulated GPU", major=9, minor=0, total_memory=80 * 2**30)
HOST = SimpleNamespace(has_compiler=True)
_INTERNAL = tuple(f"{Path(file).parent}{os.sep}" for file in (__file__, torch.__file__))
_settings = SimpleNamespace(sync_debug_mode=0)
_thread = threading.local()


def device_of(tensor):
    """The GPU that it is on, or None."""
    if tensor.layout is not torch.strided:
        return None
    return getattr(tensor.untyped_storage(), "gpu", None)


def device_count():
    """Ray gives an actor its GPUs through this variable."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1")
    return min(len([name for name in visible.split(",") if name]), len(_DEVICES))


def current_device():
    return getattr(_thread, "index", 0)


def resolve(name=None):
    """The device that a name, an index or None stands for."""
    if not isinstance(name, int | None):
        named = torch.device(name)
        if named.type != "cuda":
            return named
        name = named.index
    if not device_count():
        raise RuntimeError("No CUDA GPUs are available")
    index = current_device() if name is None else name
    if index >= device_count():
        raise torch.AcceleratorError("CUDA error: invalid device ordinal")
    return _DEVICES[index]


@dataclass
class Stream:
    """Kernels run at once. Only copies to the host lag, until something waits for them."""

    queued: int = 0
    copies: deque = field(default_factory=deque)  # each one's number, destination and values

    def delay_copy(self, copied):
        """Hides what has just been copied into this tensor."""
        self.queued += 1
        self.copies.append((self.queued, copied.data, copied.detach().clone()))
        copied.data.fill_(torch.nan if copied.is_floating_point() else 1)

    def finish(self, number):
        while self.copies and self.copies[0][0] <= number:
            _, destination, values = self.copies.popleft()
            with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
                destination.copy_(values)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def synchronize(self, cause="synchronize"):
        self.finish(self.queued)
        frame = sys._getframe()
        while frame.f_back and frame.f_code.co_filename.startswith(_INTERNAL):
            frame = frame.f_back
        file, line = frame.f_code.co_filename, frame.f_lineno
        stalls[cause, f"{file}:{line}"] += 1
        message = "called a synchronizing CUDA operation"
        if _settings.sync_debug_mode in (2, "error"):
            raise RuntimeError(message)
        if _settings.sync_debug_mode in (1, "warn"):
            warnings.warn_explicit(message, UserWarning, file, line)


streams = defaultdict(Stream)  # by device


class Event:
    def __init__(self, *_, **__):
        self._stream, self._number = Stream(), 0

    def record(self, stream=None):
        self._stream = stream or streams[resolve()]
        self._number = self._stream.queued

    def synchronize(self):
        self._stream.finish(self._number)


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, instance):
        return isinstance(instance, cls.__base__)


class Generator(torch.Generator, metaclass=_AnyGenerator):
    device = CPU

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator.device = resolve(device)
        return generator


def _is_available():
    # While it is imported, bitsandbytes would look for CUDA's libraries. Its CPU kernels serve.
    importing = getattr(sys.modules.get("bitsandbytes"), "__spec__", None)
    return device_count() > 0 and not getattr(importing, "_initializing", False)


def _set_device(device):
    _thread.index = resolve(device).index


@contextmanager
def _using(device):
    before = current_device()
    if device not in (None, -1):
        _set_device(device)
    try:
        yield
    finally:
        _thread.index = before


API = {
    "is_available": _is_available,
    "device_count": device_count,
    "current_device": current_device,
    "set_device": _set_device,
    "device": _using,
    "Event": Event,
    "current_stream": lambda device=None: streams[resolve(device)],
    "synchronize": lambda device=None: streams[resolve(device)].synchronize(),
    "set_sync_debug_mode": lambda mode: setattr(_settings, "sync_debug_mode", mode),
    "is_current_stream_capturing": lambda: False,
    "is_bf16_supported": lambda including_emulation=True: including_emulation or CARD.major >= 8,
    "get_device_name": lambda device=None: CARD.name,
    "get_device_capability": lambda device=None: (CARD.major, CARD.minor),
    "get_device_properties": lambda device=None: CARD,
    "mem_get_info": lambda device=None: (CARD.total_memory, CARD.total_memory),
    "memory_allocated": lambda device=None: 0,
    "memory_reserved": lambda device=None: 0,
    # Draws that name no generator come from the CPU's.
    "get_rng_state": lambda device=None: torch.empty(0, dtype=torch.uint8),
    "set_rng_state": lambda state, device=None: None,
}
