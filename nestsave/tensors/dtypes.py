"""The dtype table: how a NumPy dtype is written in a file, and read back."""

import contextlib
import functools
import re
from typing import Any

import numpy as np
import numpy.typing as npt

from nestsave import limits
from nestsave.errors import UnsupportedTypeError

Array = npt.NDArray[Any]
DType = np.dtype[Any]
Shape = tuple[int, ...]

_STANDARD = {
    name: np.dtype(name) if np.little_endian else np.dtype(name).newbyteorder("<")
    for name in (
        *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
        *("float16", "float32", "float64", "complex64", "complex128"),
    )
}
# Types that NumPy lacks, with their sizes. Those narrower than a byte take a whole one.
_EXTENDED = {
    "bfloat16": 2,
    "complex32": 4,
    "bcomplex32": 4,
    **dict.fromkeys(("float4_e2m1fn", "float4_e2m1fn_x2", "float6_e2m3fn", "float6_e3m2fn"), 1),
    **{f"float8_{name}": 1 for name in ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz")},
    **{f"float8_{name}": 1 for name in ("e5m2", "e5m2fnuz", "e5m3fnu", "e8m0fnu")},
    **{f"{sign}int{bits}": 1 for sign in ("", "u") for bits in (1, 2, 4)},
}
# NumPy's long double is one of these on some machines and the other on others, under the same type string.
_LONG = {63: {"float80": 16, "complex160": 32}, 112: {"float128": 16, "complex256": 32}}
_OWN_LONG = _LONG.get(np.finfo(np.longdouble).nmant, {}) if np.dtype(np.longdouble).str == "<f16" else {}
_STANDARD |= dict(zip(_OWN_LONG, map(np.dtype, (np.longdouble, np.clongdouble))))
_EXTENDED |= {name: size for sizes in _LONG.values() if sizes is not _OWN_LONG for name, size in sizes.items()}
_TYPE_STRING = re.compile(
    r">([iuf][248]|c8|c16)|(\|[SV]|[<>]U)(0|[1-9][0-9]{0,9})|[<>][mM]8(\[([1-9][0-9]{0,9})?([YMWDhms]|[munpfa]s)\])?"
)


# Importing ml_dtypes can take a second, and torch has no use for it. So inside the package such a type is *carried*
# by one opaque field of its name, and becomes real only on its way to NumPy or JAX.
_CARRIERS = {name: np.dtype([(name, f"V{size}")]) for name, size in _EXTENDED.items()}
_NAMED = _STANDARD | _CARRIERS
_NAMES = {dtype: name for name, dtype in _NAMED.items()}


def carried(dtype: DType) -> DType:
    return _CARRIERS.get(dtype.name, dtype) if dtype.isbuiltin == 2 and dtype.isnative else dtype


def real(dtype: DType) -> DType:
    """The dtype that users see. A type that ml_dtypes lacks stays in its carrier."""
    name = _NAMES.get(dtype, "")
    return _extended(name) if name in _CARRIERS else dtype


@functools.cache
def _extended(name: str) -> DType:
    import ml_dtypes

    return np.dtype(getattr(ml_dtypes, name, _CARRIERS[name]))


def encode(dtype: DType, depth: int = 0) -> Any:
    """A name, a type string such as `<U5`, or a map for a structure or a subarray."""
    limits.check("the nesting of a dtype", depth, limits.NESTING)
    if name := _NAMES.get(carried(dtype)):
        return name
    if dtype.subdtype is not None:
        return {"base": encode(dtype.base, depth + 1), "shape": list(dtype.shape)}
    if dtype.fields is not None and not dtype.hasobject:
        if not all(type(title) is str for field in dtype.fields.values() for title in field[2:]):
            raise UnsupportedTypeError(f"the dtype {dtype} has a title that is not a string")
        fields: Any = ((name, *dtype.fields[name]) for name in dtype.names or ())
        return {
            "fields": [[name, encode(inner, depth + 1), *place] for name, inner, *place in fields],
            "size": dtype.itemsize,
            "aligned": dtype.isalignedstruct,
        }
    if _TYPE_STRING.fullmatch(dtype.str) and np.dtype(dtype.str) == dtype:
        return dtype.str
    raise UnsupportedTypeError(f"the dtype {dtype} has no byte layout that every machine shares")


def _is_field(field: Any) -> bool:
    return type(field) is list and [*map(type, field[2:])] in ([int], [int, str])


def decode(form: Any, depth: int = 0) -> DType:
    """The inverse of `encode`. It gives carriers, and never a dtype that holds pointers."""
    limits.check("the nesting of a dtype", depth, limits.NESTING)
    if isinstance(form, str):
        if form in _NAMED:
            return real(_NAMED[form]) if depth else _NAMED[form]
        if _TYPE_STRING.fullmatch(form):
            return np.dtype(form)
        raise ValueError(f"unknown dtype {form[:40]!r}")
    if "base" in form:
        if type(shape := form["shape"]) is not list or {*map(type, shape)} - {int}:
            raise ValueError("an array's shape is not made of counts")
        return np.dtype((decode(form["base"], depth + 1), tuple(shape)))
    fields = form["fields"]
    entry_types = (type(fields), type(form["size"]), type(form["aligned"]))
    if entry_types != (list, int, bool) or not all(map(_is_field, fields)):
        raise ValueError("a structure is ill described")
    layout: Any = {
        "names": [field[0] for field in fields],
        "formats": [decode(field[1], depth + 1) for field in fields],
        "offsets": [field[2] for field in fields],
        "titles": [field[3] if len(field) > 3 else None for field in fields],
        "itemsize": form["size"],
    }
    dtype: DType = np.dtype(layout)
    if form["aligned"]:
        with contextlib.suppress(ValueError):  # another machine's compiler may align the fields otherwise
            dtype = np.dtype(layout, align=True)
    return dtype


def named(name: str) -> DType | None:
    """The dtype that array libraries know by this name, if files can hold it."""
    return _NAMED.get(name)


def label(dtype: DType) -> str:
    return _NAMES.get(carried(dtype)) or str(dtype)


def opaque(itemsize: int) -> DType:
    """A dtype of this size whose copies keep every bit, padding included."""
    return np.dtype(f"u{itemsize}" if itemsize in (1, 2, 4, 8) else f"V{itemsize}")


def as_bytes(array: Array) -> Array:
    """The memory of a C-contiguous array, as a vector of bytes."""
    return np.frombuffer(array, np.uint8) if array.nbytes else np.empty(0, np.uint8)
