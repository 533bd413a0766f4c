"""See the bytes of tensors as numbers that NumPy can do arithmetic on, many small ones at a time."""

import collections
import functools
from collections.abc import Iterator

import numpy as np

from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import PIECE, Source

_SMALL = 4 << 10  # bytes. A call to NumPy costs more than its work on so few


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


def batches(tensors: list[Source]) -> Iterator[list[int]]:
    """The positions of small tensors of one dtype and size, up to a piece's worth; and of each other tensor alone."""
    alike = collections.defaultdict(list)
    for at, tensor in enumerate(tensors):
        if 0 < tensor.nbytes <= _SMALL:
            alike[tensor.dtype, tensor.nbytes].append(at)
        else:
            yield [at]
    for (_, nbytes), own in alike.items():
        yield from (own[at : at + PIECE // nbytes] for at in range(0, len(own), PIECE // nbytes))
