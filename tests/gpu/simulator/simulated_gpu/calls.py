"""What Python sees: devices in arguments become labels, and labels are read back as devices."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default

from simulated_gpu.cuda import CPU, device_of, resolve, streams
from simulated_gpu.kernels import call, gpu_among

_parse_to = torch._C._nn._parse_to
_FROM_DATA = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_PROPERTIES = {
    Tensor.device.__get__: lambda gpu: gpu,
    Tensor.is_cuda.__get__: lambda _: True,
    Tensor.is_cpu.__get__: lambda _: False,
    Tensor.get_device: lambda gpu: gpu.index,
}


class Calls(TorchFunctionMode):
    """Torch turns the mode off while it handles a call, so this module sees only the CPU."""

    def __torch_function__(self, function, _types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if read := _PROPERTIES.get(function):
            gpu = device_of(args[0])
            return read(gpu) if gpu else function(*args)
        if special := _SPECIAL.get(function):
            return special(*args, **kwargs)

        device = kwargs.get("device")
        if device is None and function in default._device_constructors():
            inherited = function in _FROM_DATA[1:] and gpu_among(args[:1])
            device = default.CURRENT_DEVICE or inherited or CPU
        elif device is None and function is Tensor.new_tensor:
            device = device_of(args[0])
        if device is not None and (device := resolve(device)).type == "cuda":
            kwargs["device"] = CPU
        if kwargs.get("generator") is not None:
            _check_generator(kwargs["generator"], device or gpu_among(args) or CPU)
        pinned = kwargs.get("pin_memory") and kwargs.pop("pin_memory")
        if function in _FROM_DATA and device and device.type != "meta":
            result = _to(_run(function, args, kwargs), device)
        else:
            result = _run(function, args, kwargs, device)
        return _pin(result) if pinned else result


def _run(function, args, kwargs, device=None):
    before = call.arguments, call.device
    call.arguments, call.device = (args, tuple(kwargs.values())), device
    try:
        return function(*args, **kwargs)
    finally:
        call.arguments, call.device = before


def _check_generator(generator, device):
    if generator.device.type != device.type:
        raise RuntimeError(
            f"Expected a '{device.type}' device type for generator but found "
            f"'{generator.device.type}'"
        )


class _Transfer(torch.autograd.Function):
    """A copy to another device, whose gradient goes back to the first."""

    @staticmethod
    def forward(context, tensor, device, options):
        context.origin = device_of(tensor) or CPU
        return _run(Tensor.to, (tensor, CPU), options | {"copy": True}, device)

    @staticmethod
    def backward(context, gradient):
        return _to(gradient, context.origin), None, None


def _parse(*args, **kwargs):
    """The device, type, blocking and memory format that the arguments of `to` ask for."""
    if args and isinstance(args[0], Tensor):
        args = (device_of(args[0]) or args[0].device, args[0].dtype, *args[1:])
    elif args and type(args[0]) is int:
        args = (resolve(args[0]), *args[1:])
    if type(kwargs.get("device")) is int:
        kwargs["device"] = resolve(kwargs["device"])
    return _parse_to(*args, **kwargs)


def _to(tensor, *args, copy=False, **kwargs):
    device, dtype, non_blocking, memory_format = _parse(*args, **kwargs)
    here = device_of(tensor) or tensor.device
    device = here if device is None else resolve(device)
    options = {"dtype": dtype, "non_blocking": non_blocking, "copy": copy}
    options["memory_format"] = memory_format or torch.preserve_format
    if device == here:
        return _run(Tensor.to, (tensor,), options)
    if "cuda" in (device.type, here.type) and device.type != "meta":
        return _Transfer.apply(tensor, device, options)
    return _run(Tensor.to, (tensor, device), options, device)


def _on_host(function):
    def checked(tensor, *args, **kwargs):
        if (gpu := device_of(tensor)) and not kwargs.get("force"):
            raise TypeError(
                f"can't convert {gpu} device type tensor to numpy. Use Tensor.cpu() to copy the "
                "tensor to host memory first."
            )
        return function(_to(tensor, CPU), *args, **kwargs)

    return checked


def _tolist(tensor):
    if gpu := device_of(tensor):
        streams[gpu].synchronize("tolist")
    return tensor.tolist()


def _pin(tensor):
    if device_of(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    pinned.untyped_storage().pinned = True
    return pinned


def _deepcopy(tensor, memo):
    with torch._C._DisableTorchDispatch():  # It copies the storage, which no operation labels.
        twin = Tensor.__deepcopy__(tensor, memo)
    if gpu := device_of(tensor):
        twin.untyped_storage().gpu = gpu
    return twin


def _device(*args, **kwargs):
    return resolve(*args) if args and type(args[0]) is int else torch.device(*args, **kwargs)


_SPECIAL = {
    torch.device: _device,
    _parse_to: _parse,
    Tensor.to: _to,
    Tensor.cpu: lambda tensor, **options: _to(tensor, CPU, **options),
    Tensor.cuda: lambda tensor, device=None, non_blocking=False: _to(
        tensor, resolve(device), non_blocking=non_blocking
    ),
    Tensor.type_as: lambda tensor, other: _to(tensor, other),
    Tensor.numpy: _on_host(Tensor.numpy),
    Tensor.__array__: _on_host(Tensor.__array__),
    Tensor.tolist: _tolist,
    Tensor.pin_memory: _pin,
    Tensor.is_pinned: lambda tensor: hasattr(tensor.untyped_storage(), "pinned"),
    Tensor.__deepcopy__: _deepcopy,
}
