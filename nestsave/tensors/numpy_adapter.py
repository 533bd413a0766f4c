"""NumPy arrays."""

import ctypes
from collections.abc import Hashable
from typing import Any

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import Source

_SUBCLASSES: dict[str, Any] = {"matrix": np.matrix, "recarray": np.recarray}


def variant(tensor: Array) -> str:
    cls = type(tensor)
    if cls in (np.ndarray, np.memmap):
        return ""
    if cls in _SUBCLASSES.values():
        return cls.__name__
    raise UnsupportedTypeError("a subclass of ndarray may hold more than its values")


def identities(tensors: list[Array]) -> list[Hashable]:
    # An address costs five times as much as an id, and only a view needs one.
    return [id(array) if array.base is None else _view_identity(array) for array in tensors]


def _view_identity(view: Array) -> Hashable:
    base, layout = view.base, (view.shape, view.strides, view.dtype)
    if isinstance(base, np.ndarray) and base.base is None and (base.shape, base.strides, base.dtype) == layout:
        return id(base)
    try:
        return ctypes.addressof(ctypes.c_char.from_buffer(view)), layout  # type: ignore[arg-type]
    except (TypeError, ValueError):  # read-only, strided or empty: the general way is three times slower
        return view.ctypes.data, layout


def sources(tensors: list[Array]) -> list[Source]:
    return list(map(np.asarray, tensors))


targets = sources


def holds(dtype: DType) -> bool:
    return True


def device(wanted: Any) -> None:
    return None


def from_host(arrays: list[Array], place: None) -> list[Any]:
    return [array.view(dtypes.real(array.dtype)) if array.dtype.names else array for array in arrays]


def dress(tensors: list[Array], variant: str) -> list[Any]:
    if variant not in _SUBCLASSES:
        return tensors
    views = {id(array): array.view(_SUBCLASSES[variant]) for array in tensors}
    return [views[id(array)] for array in tensors]
