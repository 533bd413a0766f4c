"""See a tensor's bytes as numbers that NumPy can do arithmetic on."""

import functools

import numpy as np

from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array, DType


@functools.lru_cache(maxsize=256)
def is_numeric(dtype: DType) -> bool:
    dtype = dtypes.carried(dtype)
    return dtype.kind in "biufc" or dtypes.label(dtype) == "bfloat16" or dtypes.real(dtype) != dtype


def numbers(data: Array, dtype: DType) -> Array:
    """Exactly the values of a vector of bytes, in one of NumPy's own types."""
    dtype = dtypes.carried(dtype)
    if dtype.kind in "iuc" or (dtype.kind == "f" and dtype.itemsize > 2):
        return data.view(dtype)
    if dtype.kind == "b":
        return data
    if dtypes.label(dtype) == "bfloat16":  # common enough to spare the import of ml_dtypes
        return np.left_shift(data.view("<u2"), 16, dtype=np.uint32).view(np.float32)
    label = dtypes.label(dtype)
    wide = np.complex64 if "complex" in label else np.int8 if "int" in label else np.float32
    return data.view(dtypes.real(dtype)).astype(wide)
