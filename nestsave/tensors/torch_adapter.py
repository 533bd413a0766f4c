"""Torch tensors."""

import functools
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes, regions
from nestsave.tensors.dtypes import Array, DType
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
        raise UnsupportedTypeError("a subclass of Tensor may hold more than its values")
    if tensor.is_meta:
        raise UnsupportedTypeError("a meta tensor has no values")
    if tensor.is_quantized:
        raise UnsupportedTypeError("it is quantized; save its int_repr() and scales, or dequantize() it")
    if tensor.is_nested or tensor.is_mkldnn:
        raise UnsupportedTypeError("it is not a dense tensor; convert it with unbind() or to_dense()")
    if _numpy_dtype(tensor.dtype) is None:
        raise UnsupportedTypeError(f"{tensor.dtype} has no fixed byte layout; view it as torch.uint8")
    if tensor.layout is torch.strided and tensor.numel() and not tensor.untyped_storage().nbytes():
        raise UnsupportedTypeError("its storage has been freed, so it has no values")
    if cls is torch.Tensor:
        return "grad" if tensor.requires_grad else ""
    return "parameter+grad" if tensor.requires_grad else "parameter"


def identities(tensors: list[Any]) -> list[Hashable]:
    return [
        (address, t.shape, t.stride(), t.dtype, t.device, t.is_conj(), t.is_neg())
        if (address := t.data_ptr())
        else id(t)
        for t in tensors
    ]


class _Memory:
    """Shows NumPy a tensor's memory. `Tensor.numpy` would forbid resizing the user's tensor from then on."""

    __slots__ = ("__array_interface__", "storage")

    def __init__(self, tensor: Any, width: int) -> None:
        self.storage = tensor.untyped_storage()
        self.__array_interface__ = {
            "version": 3,
            "data": (tensor.data_ptr(), False),
            "shape": tuple(tensor.shape),
            "typestr": f"|V{width}",
            "strides": None if tensor.is_contiguous() else tuple(stride * width for stride in tensor.stride()),
        }


class _Copied(Deferred):
    """A tensor that only torch can read: it is on a device, or has a pending conjugation or negation."""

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
    if not tensor.numel():
        return np.empty(tuple(tensor.shape), dtype)
    if not tensor.is_cpu or tensor.is_conj() or tensor.is_neg():
        return _Copied(tensor, dtype)
    return np.asarray(_Memory(tensor, dtype.itemsize)).view(dtype)


def sources(tensors: list[Any]) -> list[Source]:
    return list(map(_source, tensors))


def holds(dtype: DType) -> bool:
    return _torch_dtype(dtype) is not None


def _tensor(array: Array) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(dtypes.opaque(array.itemsize))).view(_torch_dtype(array.dtype))


def wrap(arrays: list[Array], variant: str) -> list[Any]:
    tensors = {id(array): _tensor(array) for array in arrays}
    if variant.startswith("parameter"):
        tensors = {key: torch.nn.Parameter(tensor, variant.endswith("grad")) for key, tensor in tensors.items()}
    elif variant == "grad":
        tensors = {key: tensor.requires_grad_() for key, tensor in tensors.items()}
    return [tensors[id(array)] for array in arrays]
