"""Arrays that are stored as several parts: masked, sparse, and those that hold objects."""

import math
from typing import Any

import numpy as np

from nestsave import limits
from nestsave.errors import UnsupportedTypeError
from nestsave.packing import require
from nestsave.tree.nodes import RECORD, SCALARS, Parts, Static, Type

_SPARSE_PARTS = {
    "sparse_coo": ("_indices", "_values"),
    **dict.fromkeys(("sparse_csr", "sparse_bsr"), ("crow_indices", "col_indices", "values")),
    **dict.fromkeys(("sparse_csc", "sparse_bsc"), ("ccol_indices", "row_indices", "values")),
}


def split_objects(array: Any) -> Parts:
    if array.dtype.char not in "OT" or array.dtype != np.dtype(array.dtype.char):
        raise UnsupportedTypeError(f"the dtype {array.dtype} mixes objects with other data")
    origin = Type(RECORD, "objects", "", ("items", "shape", "dtype"))
    return Parts(origin, None, (list(array.flat), Static(array.shape), Static(array.dtype)))


def _is_shape(shape: Any) -> bool:
    return type(shape) is tuple and len(shape) <= limits.DIMENSIONS and all(type(length) is int for length in shape)


def build_objects(items: list[Any], shape: tuple[int, ...], dtype: Any) -> Any:
    require(type(items) is list and _is_shape(shape) and isinstance(dtype, np.dtype), "a part has the wrong type")
    require(math.prod(shape) == len(items) and dtype.char in "OT", "its parts disagree")
    if dtype.char == "T":
        require(all(type(item) is str for item in items), "an item is not a string")
        return np.array(items, dtype).reshape(shape)
    return np.fromiter(items, object, len(items)).reshape(shape)


def split_masked(array: Any) -> Parts:
    mask = None if array.mask is np.ma.nomask else array.mask
    # Reading `fill_value` would set it on the user's array.
    fill = None if array._fill_value is None else array._fill_value[()]
    origin = Type(RECORD, "masked", "", ("data", "mask", "fill_value", "hard_mask"))
    return Parts(origin, None, (array.data, mask, Static(fill), Static(bool(array.hardmask))))


def build_masked(data: Any, mask: Any, fill: Any, hard: bool) -> Any:
    """None if the parts were loaded into another library, or if NumPy would have to interpret the fill value."""
    is_scalar = type(fill) in SCALARS or isinstance(fill, np.generic)
    if not isinstance(data, np.ndarray) or not isinstance(mask, np.ndarray | None) or not is_scalar:
        return None
    fits = mask is None or (mask.shape, mask.dtype) == (data.shape, np.ma.make_mask_descr(data.dtype))
    require(fits and type(hard) is bool, "its mask does not fit its data")
    return np.ma.MaskedArray(data, np.ma.nomask if mask is None else mask, fill_value=fill, hard_mask=hard)


def split_sparse(tensor: Any, variant: str) -> Parts:
    layout = str(tensor.layout).removeprefix("torch.")
    names = _SPARSE_PARTS[layout]
    parts = [getattr(tensor.detach(), name)() for name in names]
    facts = {"shape": tuple(tensor.shape), "coalesced": tensor.is_sparse and tensor.is_coalesced(), "variant": variant}
    origin = Type(RECORD, "sparse", layout, (*(name.lstrip("_") for name in names), *facts))
    return Parts(origin, None, (*parts, *map(Static, facts.values())))


def build_sparse(torch: Any, layout: str, *children: Any) -> Any:
    """None if the parts were loaded into another library."""
    *parts, shape, coalesced, variant = children
    if torch is None or not all(isinstance(part, torch.Tensor) for part in parts):
        return None
    require(layout in _SPARSE_PARTS, "unknown sparse layout")
    require(_is_shape(shape) and type(coalesced) is bool and type(variant) is str, "a part has the wrong type")
    if layout == "sparse_coo":
        tensor = torch.sparse_coo_tensor(*parts, shape, is_coalesced=coalesced, check_invariants=True)
    else:
        tensor = torch.sparse_compressed_tensor(*parts, shape, layout=vars(torch)[layout], check_invariants=True)
    needs_grad = variant.endswith("grad")
    return torch.nn.Parameter(tensor, needs_grad) if "parameter" in variant else tensor.requires_grad_(needs_grad)
