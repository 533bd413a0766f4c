"""Change a host array's dtype, and notice when that would do more than round."""

import numpy as np

from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array, DType


class RangeError(ValueError):
    """Carries a value that the new dtype cannot hold."""


def widened(dtype: DType) -> DType | None:
    """One of NumPy's own numeric types that holds every value of this one, if it is numeric."""
    dtype, name = dtypes.real(dtypes.carried(dtype)), dtypes.label(dtype)
    if dtype.isbuiltin != 2:
        return dtype if dtype.kind in "biufc" else None
    return np.dtype(np.complex64 if "complex" in name else np.int8 if "int" in name else np.float32)


def possible(old: DType, new: DType) -> bool:
    if old.kind == new.kind and old.kind in "SU":
        return old.itemsize <= new.itemsize
    return widened(old) is not None and widened(new) is not None


def is_safe(old: DType, new: DType) -> bool:
    """Whether no value could fail, so that none has to be looked at beforehand."""
    wide = widened(old)
    return wide is None or (new.names is None and np.can_cast(wide, new))


def cast(array: Array, dtype: DType) -> Array:
    """Floats may be rounded. Nothing finite may become infinite or NaN, and an integer must be exact."""
    if dtypes.carried(array.dtype) == dtype:
        return array
    old, new = widened(array.dtype), widened(dtype)
    if old is None or new is None:
        return array.astype(dtype)
    with np.errstate(all="ignore"):
        values = array.view(dtypes.real(array.dtype)).astype(old, copy=False)
        result = (values if new.kind == "c" else values.real).astype(dtypes.real(dtype))
        if is_safe(array.dtype, dtype):
            return result
        back = result.astype(new, copy=False)
        if new.kind in "biu":
            # The comparison may round to floats, so the way back is checked too.
            wrong = (back != values) | (back.astype(old) != values)
        else:
            wrong = np.isfinite(values) & ~np.isfinite(back)
            if old.kind == "c" and new.kind != "c":
                wrong = wrong | (values.imag != 0)
    if wrong.any():
        raise RangeError(values.reshape(-1)[np.argmax(wrong)].item())
    return result
