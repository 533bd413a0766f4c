"""Flax's MessagePack, as `flax.serialization.to_bytes` writes it. Flax itself is not needed."""

from contextlib import ExitStack
from typing import Any

import numpy as np

from nestsave.formats import streams
from nestsave.formats.interface import Imported, decoding, is_unreadable, unsupported
from nestsave.formats.messagepack import Document, owned
from nestsave.packing import require
from nestsave.store import identify
from nestsave.tensors import dtypes

_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3
_CHUNKED = "__msgpack_chunked_array__"


def read(path: str, resources: ExitStack) -> Imported:
    with decoding(identify.FLAX):
        return Imported(Document(streams.mapped(path), _map, _extension).parse())


def _extension(code: int, data: Any) -> Any:
    if code == _COMPLEX:
        return complex(*Document(data).parse())
    if code not in (_ARRAY, _SCALAR):
        return unsupported(f"it has the MessagePack extension type {code}, which Flax does not write")
    shape, name, values = Document(data).parse()
    array = streams.in_memory(values, name, shape, name)
    return array if code == _ARRAY or is_unreadable(array) else array.view(dtypes.real(array.dtype))[()]


def _map(members: dict[Any, Any]) -> Any:
    if _CHUNKED not in members:
        return {owned(key): owned(value) for key, value in members.items()}
    # Flax cuts an array of more than 1 GiB into vectors.
    shape, chunks = ([part[str(at)] for at in range(len(part))] for part in (members["shape"], members["chunks"]))
    if unreadable := list(filter(is_unreadable, chunks)):
        return unreadable[0]
    dtype, nbytes = chunks[0].dtype, sum(chunk.nbytes for chunk in chunks)
    require(all(isinstance(chunk, np.ndarray) and chunk.dtype == dtype for chunk in chunks), "chunks differ in type")
    return streams.misfit(dtypes.label(dtype), shape, nbytes, dtype) or streams.Streamed(
        dtype, tuple(shape), lambda: map(dtypes.as_bytes, chunks)
    )
