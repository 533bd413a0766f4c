"""Torch tensors."""

import ctypes
import functools
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes, libraries, regions, staging
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.source import Deferred, Source


@functools.cache
def _numpy_dtype(dtype: Any) -> DType | None:
    return dtypes.named(str(dtype).removeprefix("torch."))


@functools.cache
def _torch_dtype(dtype: DType) -> Any:
    name = dtypes.label(dtype)
    found = vars(torch).get(name)
    # Torch has names for integers narrower than a byte, and no operations on them.
    narrow = "int" in name and dtype.kind not in "iu"
    return found if isinstance(found, torch.dtype) and not narrow else None


def variant(tensor: Any) -> str:
    cls = type(tensor)
    if cls is not torch.Tensor and cls is not torch.nn.Parameter:
        if torch.nn.parameter.is_lazy(tensor):
            raise UnsupportedTypeError("it is uninitialized; run the lazy module once before saving")
        if hasattr(cls, "device_mesh"):
            raise UnsupportedTypeError(libraries.SHARDED)
        raise UnsupportedTypeError("a subclass of Tensor may hold more than its values")
    if tensor.is_meta:
        raise UnsupportedTypeError("a meta tensor has no values")
    if _numpy_dtype(tensor.dtype) is None:
        if tensor.is_quantized:
            raise UnsupportedTypeError("it is quantized; save its int_repr() and scales, or dequantize() it")
        raise UnsupportedTypeError(f"{tensor.dtype} has no fixed byte layout; view it as torch.uint8")
    is_strided = tensor.layout is torch.strided
    if tensor.is_nested or (not is_strided and tensor.is_mkldnn):
        raise UnsupportedTypeError("it is not a dense tensor; convert it with unbind() or to_dense()")
    if is_strided and not fits_storage(tensor):
        raise UnsupportedTypeError("its storage has been freed or cut short, so it has no values")
    if cls is torch.Tensor:
        return "grad" if tensor.requires_grad else ""
    return "parameter+grad" if tensor.requires_grad else "parameter"


def fits_storage(tensor: Any) -> bool:
    width = tensor.itemsize
    if tensor.is_contiguous():
        reach = tensor.nbytes
    else:
        reach = width * (1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride())))
    return tensor.storage_offset() * width + reach <= tensor.untyped_storage().nbytes() or not tensor.numel()


def identities(tensors: list[Any]) -> list[Hashable]:
    addresses = list(map(torch.Tensor.data_ptr, tensors))
    if all(addresses) and len(set(addresses)) == len(addresses):
        return list(addresses)
    return [
        (address, t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg()) if address else (id(t),)
        for address, t in zip(addresses, tensors)
    ]


class _Memory(ctypes.Array[ctypes.c_char]):
    """Shows NumPy the memory from an address on. `Tensor.numpy` would forbid resizing the user's tensor ever after."""

    _type_, _length_ = ctypes.c_char, sys.maxsize // 2
    storage: Any  # keeps that memory


class _Copied(Deferred):
    """A tensor that only torch can read: it is on a device, has no memory, or is yet to be conjugated or negated."""

    def __init__(self, tensor: Any, dtype: DType) -> None:
        super().__init__(dtype, tuple(tensor.shape))
        self._tensor = tensor.detach()

    def fill(self, start: int, out: Array) -> None:
        for region, part in self.parts(start, out):
            target = torch.from_numpy(part).view(self._tensor.dtype).view(regions.extent(region))
            target.copy_(self._tensor[regions.slices(region)])

    def put(self, start: int, data: Array) -> None:
        with torch.inference_mode(self._tensor.is_inference()):
            for region, part in self.parts(start, data):
                values = torch.from_numpy(part).view(self._tensor.dtype).view(regions.extent(region))
                self._tensor[regions.slices(region)].copy_(values)


def _source(tensor: Any) -> Source:
    dtype = _numpy_dtype(tensor.dtype)
    assert dtype is not None
    if 0 in (shape := tensor.shape):
        return np.empty(shape, dtype)
    if not (address := tensor.data_ptr()) or tensor.is_conj() or tensor.is_neg():
        return _Copied(tensor, dtype)
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    if (ordinal := _gpu(tensor)) is not None and not staging.unavailable():
        return staging.DeviceTensor(tensor, ordinal, address, dtype, tuple(shape), strides)
    if not tensor.is_cpu:
        return _Copied(tensor, dtype)
    memory: Any = _Memory.from_address(address)
    memory.storage = tensor.untyped_storage()
    return np.ndarray(shape, dtype, memory, 0, strides)


def _gpu(tensor: Any) -> int | None:
    return tensor.device.index if tensor.is_cuda else None


def sources(tensors: list[Any]) -> list[Source]:
    # Other threads make the copies, on other streams. Even new memory may still be in use by work that is queued.
    for ordinal in set(map(_gpu, tensors)) - {None}:
        torch.cuda.current_stream(ordinal).synchronize()
    return list(map(_source, tensors))


def targets(tensors: list[Any]) -> list[Source]:
    # Autograd then refuses a backward pass that needs the old values, as it does after `copy_`.
    torch.autograd.graph.increment_version([tensor for tensor in tensors if not tensor.is_inference()])
    return sources(tensors)


def holds(dtype: DType) -> bool:
    return _torch_dtype(dtype) is not None


def _tensor(array: Array) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(dtypes.opaque(array.itemsize))).view(_torch_dtype(array.dtype))


def device(wanted: Any) -> Any:
    kind, number = libraries.parse_device(wanted)
    if kind in ("", "cpu"):
        return None
    backend: Any = vars(torch).get(kind)
    libraries.check_device(wanted, "torch", number, backend.device_count() if hasattr(backend, "device_count") else 0)
    return torch.device(kind, number)


def empty(dtype: DType, shape: Shape, place: Any) -> Any:
    return torch.empty(shape, dtype=_torch_dtype(dtype), device=place)


def from_host(arrays: list[Array], place: None) -> list[Any]:
    return list(map(_tensor, arrays))


def dress(tensors: list[Any], variant: str) -> list[Any]:
    if variant.startswith("parameter"):
        dressed = {id(tensor): torch.nn.Parameter(tensor, variant.endswith("grad")) for tensor in tensors}
    elif variant == "grad":
        dressed = {id(tensor): tensor.detach().requires_grad_() for tensor in tensors}
    else:
        return tensors
    return [dressed[id(tensor)] for tensor in tensors]
