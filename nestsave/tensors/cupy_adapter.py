"""CuPy arrays."""

from collections.abc import Hashable
from typing import Any

import cupy
import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes, libraries, staging
from nestsave.tensors.dtypes import DType, Shape
from nestsave.tensors.source import Source


def variant(tensor: Any) -> str:
    if type(tensor) is not cupy.ndarray:
        raise UnsupportedTypeError("a subclass of cupy.ndarray may hold more than its values")
    if not holds(tensor.dtype):
        raise UnsupportedTypeError(f"a CuPy array of {tensor.dtype} cannot be staged; save its .get()")
    return ""


def identities(tensors: list[Any]) -> list[Hashable]:
    return [(a.data.ptr, a.shape, a.strides, a.dtype, a.device.id) if a.size else id(a) for a in tensors]


def _source(array: Any) -> Source:
    if not array.size:
        return np.empty(array.shape, array.dtype)
    strides = None if array.flags.c_contiguous else array.strides
    return staging.DeviceTensor(array, array.device.id, array.data.ptr, array.dtype, array.shape, strides)


def sources(tensors: list[Any]) -> list[Source]:
    for ordinal in {array.device.id for array in tensors}:
        with cupy.cuda.Device(ordinal):
            cupy.cuda.get_current_stream().synchronize()
    return list(map(_source, tensors))


targets = sources


def holds(dtype: DType) -> bool:
    name = dtypes.label(dtype)
    if name == "bfloat16":
        return int(cupy.__version__.partition(".")[0]) >= 14
    return dtypes.named(name) is not None and dtypes.carried(dtype).names is None


def device(wanted: Any) -> int:
    kind, ordinal = ("cuda", wanted.id) if isinstance(wanted, cupy.cuda.Device) else libraries.parse_device(wanted)
    libraries.check_device(wanted, "cupy", ordinal, cupy.cuda.runtime.getDeviceCount() if kind in ("cuda", "") else 0)
    return cupy.cuda.Device().id if ordinal is None else ordinal


def empty(dtype: DType, shape: Shape, place: int) -> Any:
    with cupy.cuda.Device(place):
        return cupy.empty(shape, dtypes.real(dtype))


def dress(tensors: list[Any], variant: str) -> list[Any]:
    return tensors
