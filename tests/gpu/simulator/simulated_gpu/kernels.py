"""CUDA's rules for one operation, applied below autograd so that backward passes obey them too."""

import threading
from functools import cache

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from simulated_gpu import launches
from simulated_gpu.cuda import CPU, HOST, device_of, streams

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_HALVES = (torch.float16, torch.bfloat16)
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "mv", "addmv", "dot"}
_SUMMED_IN_FP32 = _PRODUCTS | {"convolution"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_ALLOCATING = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_FREE = _ALLOCATING | {"_unsafe_view", "_local_scalar_dense", "resize_", "set_"}
# The host reads a value, the size of the result, or whether a solver converged.
_STALLING = {
    *("_local_scalar_dense", "equal", "allclose"),
    *("nonzero", "masked_select", "bincount", "_unique2", "unique_dim", "unique_consecutive"),
    "repeat_interleave",
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig"),
}


class _Call(threading.local):
    """The call from Python that the operations are part of."""

    arguments = ()
    device = None  # if the call says where its result goes


call = _Call()


def tensors_in(values):
    found = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, list | tuple):
            found += tensors_in(value)
    return found


def gpu_among(values):
    return next(filter(None, map(device_of, tensors_in(values))), None)


class Kernels(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Nothing is compiled, and the guard against it is slow.

    def __torch_dispatch__(self, op, _types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with torch._C.DisableTorchFunction():
            name, is_composite = _describe(op)
            if is_composite:  # Inference mode skips autograd, which would have taken it apart.
                with self:
                    return op._op_dk(_COMPOSITE, *args, **kwargs)
            if op.is_view:
                return op(*args, **kwargs)
            return _launch(op, name, args, kwargs)


@cache
def _describe(op):
    is_composite = torch._C._dispatch_has_kernel(op.name()) and op.has_kernel_for_dispatch_key(
        _COMPOSITE
    )
    return op.overloadpacket.__name__, is_composite


def _launch(op, name, args, kwargs):
    inputs = tensors_in((*args, *kwargs.values()))
    # What torch allocates for its own use belongs with the call's arguments.
    source = gpu_among(inputs or call.arguments)
    target = (call.device if "device" in kwargs else None) or source
    if not (source and inputs) and (target is None or target.type != "cuda"):
        return op(*args, **kwargs)

    if name == "copy_":
        result = op(*args, **kwargs)
        _copied(args[1], result, non_blocking=any(args[2:]))
        return result
    if source and inputs:
        _check(name, args, inputs, source)
    if name in _SUMMED_IN_FP32 and args[0].dtype in _HALVES and "out" not in kwargs:
        result = _in_fp32(op, args, kwargs)
    else:
        result = op(*args, **kwargs)
    if target.type == "cuda":
        for output in tensors_in([result]):
            if not output.is_meta and not any(output is each for each in inputs):
                output.untyped_storage().gpu = target
    if name == "_to_copy":
        _copied(args[0], result, kwargs.get("non_blocking", False))
    elif name not in _FREE and target.type == "cuda":
        launches[name] += 1
    return result


def _check(name, args, inputs, gpu):
    indices = tensors_in(args[1]) if name in _INDEXING else []
    for tensor in inputs:
        if (own := device_of(tensor)) == gpu:
            continue
        # A kernel takes a CPU scalar as a number, and indexing uploads its indices.
        is_number = not tensor.ndim and not (name.endswith("_") and tensor is args[0])
        if own or not (is_number or any(tensor is index for index in indices)):
            raise RuntimeError(
                "Expected all tensors to be on the same device, but found at least two devices, "
                f"{gpu} and {own or CPU}! (in {name})"
            )
    if name in _PRODUCTS and not (args[0].is_floating_point() or args[0].is_complex()):
        raise NotImplementedError(f'"{name}_cuda" not implemented for {args[0].dtype}')
    if name == "int8_vectorwise_quant" and not args[0].is_contiguous():
        raise RuntimeError("bitsandbytes' CUDA quantiser ignores strides, and would misread this")

    if name == "bmm" and args[0].shape[2] == 1 and not HOST.has_compiler and _uses_triton():
        raise RuntimeError("Failed to find C compiler")

    if name in _STALLING:
        streams[gpu].synchronize(name)
    elif any(index.ndim and not device_of(index) for index in indices):
        streams[gpu].synchronize("indices on the host")
    elif any(index.dtype is torch.bool for index in indices):
        fills = name != "index" and len(indices) == 1 and not device_of(args[2])
        if not fills:  # `x[mask] = number` becomes masked_fill_.
            streams[gpu].synchronize("mask as an index")


def _uses_triton():
    """For an outer product, as torch does from 2.13 on."""
    return hasattr(torch.backends, "python_native") and torch.backends.python_native.triton.enabled


def _in_fp32(op, args, kwargs):
    """As tensor cores do. It is also far quicker than a CPU's own products of halves."""
    if len({each.dtype for each in tensors_in(args)}) > 1:
        return op(*args, **kwargs)  # which raises
    widened = [each.float() if isinstance(each, Tensor) else each for each in args]
    return op(*widened, **kwargs).to(args[0].dtype)


def _copied(original, copy, non_blocking):
    source, target = device_of(original), device_of(copy)
    if original.is_meta or copy.is_meta or not copy.numel():
        return
    launches["copy"] += 1
    if source and not target:
        if non_blocking:
            streams[source].delay_copy(copy)
        else:
            streams[source].synchronize("download")
    elif not source and not (non_blocking and hasattr(original.untyped_storage(), "pinned")):
        streams[target].synchronize("upload")
