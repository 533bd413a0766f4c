"""Tensors that stay in a foreign file until their bytes are asked for."""

import io
import math
import mmap
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestsave import limits
from nestsave.errors import CorruptFileError, about
from nestsave.formats.interface import cause, damaged, unsupported
from nestsave.store import files
from nestsave.store.index import Form
from nestsave.tensors import dtypes, source
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.source import Deferred, Source

_BIG_ENDIAN = ">" if np.little_endian else ">="


class DamagedTensorError(CorruptFileError):
    """Carries a tensor up to the layer that knows its path."""

    def __init__(self, tensor: Deferred, reason: str) -> None:
        super().__init__(reason)
        self.tensor = tensor


def mapped(path: str) -> mmap.mmap:
    """It closes when its last view dies."""
    with open(path, "rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


def misfit(dtype_name: str | None, shape: Sequence[Any], nbytes: int, original: object) -> Any:
    """Why a tensor's description cannot be used, as a leaf to take its place; else None."""
    if (dtype := dtypes.named(dtype_name or "")) is None:
        return unsupported(f"its element type {original} is not supported; convert it to a plain number type first")
    return wrong_shape(dtype, shape, nbytes)


def wrong_shape(dtype: DType, shape: Sequence[Any], nbytes: int) -> Any:
    """As `misfit`, once the dtype is known."""
    if len(shape) > limits.DIMENSIONS:
        return damaged(f"its shape has {len(shape):,} axes")
    if not all(type(length) is int and length >= 0 for length in shape) or math.prod(shape) * dtype.itemsize != nbytes:
        return damaged(f"its shape {tuple(shape)} of {dtypes.label(dtype)} does not fit its {nbytes:,} bytes")
    if Form(dtype, tuple(shape)).is_impossibly_large:
        return damaged(f"its shape {tuple(shape)} is impossibly large")
    return None


def in_memory(data: Any, dtype_name: str | None, shape: Sequence[Any], original: object) -> Any:
    """A view of some bytes. `original` is the format's own name for the element type."""
    return misfit(dtype_name, shape, len(data), original) or np.ndarray(shape, dtypes.named(dtype_name or ""), data)


def in_file(
    file: io.FileIO, offset: int, nbytes: int, dtype_name: str | None, shape: Sequence[Any], original: object
) -> Any:
    """A tensor that lies in a file in C order."""
    length = os.fstat(file.fileno()).st_size
    if offset + nbytes > length:
        return damaged(f"the file is truncated: it has {length:,} bytes, and this tensor ends at {offset + nbytes:,}")
    problem = misfit(dtype_name, shape, nbytes, original)
    return problem or InFile(file, offset, np.dtype(dtypes.named(dtype_name or "")), tuple(shape))


class InFile(Deferred):
    def __init__(self, file: io.FileIO, offset: int, dtype: DType, shape: Shape) -> None:
        super().__init__(dtype, shape)
        self._file, self._offset = self.place = file, offset

    def fill(self, start: int, out: Array) -> None:
        with about(str(self._file.name)):
            files.read_into(self._file, self._offset + start, out)


class Swapped(Deferred):
    """A tensor of big-endian numbers, as little-endian ones."""

    def __init__(self, tensor: Source) -> None:
        super().__init__(dtypes.carried(tensor.dtype).newbyteorder("<"), tensor.shape)
        self._tensor = tensor

    def fill(self, start: int, out: Array) -> None:
        source.fill(self._tensor, start, out)
        out.view(f"u{self.dtype.itemsize // (2 if self.dtype.kind == 'c' else 1)}").byteswap(inplace=True)


def little_endian(tensor: Source) -> Source:
    return Swapped(tensor) if tensor.dtype.byteorder in _BIG_ENDIAN and tensor.dtype.kind in "iufc" else tensor


@dataclass(eq=False)
class _Piece:
    start: int
    data: Array
    unread: int


class Streamed(Deferred):
    """A tensor that can only be decoded from its start. `decode` yields its bytes in C order, in pieces of any size.

    Threads ask for neighbouring runs slightly out of order, so each piece is held until all of it has been taken.
    """

    def __init__(self, dtype: DType, shape: Shape, decode: Callable[[], Iterator[Array]]) -> None:
        super().__init__(dtype, shape)
        self._decode = decode
        self._lock = threading.Lock()
        self._rest: Iterator[Array] = iter(())
        self._held: list[_Piece] = []
        self._decoded = self.nbytes

    def fill(self, start: int, out: Array) -> None:
        with self._lock:
            while len(out):
                piece = self._piece_at(start)
                part = piece.data[start - piece.start :][: len(out)]
                out[: len(part)] = part
                start, out, piece.unread = start + len(part), out[len(part) :], piece.unread - len(part)
                if piece.unread <= 0:
                    self._held.remove(piece)

    def _piece_at(self, position: int) -> _Piece:
        for piece in self._held:
            if 0 <= position - piece.start < len(piece.data):
                return piece
        try:
            if position < self._decoded:
                self._rest, self._held, self._decoded = self._decode(), [], 0
            while self._decoded <= position:
                if (data := next(self._rest, None)) is None:
                    raise ValueError("its data ends early")
                self._held.append(_Piece(self._decoded, data, len(data)))
                self._decoded += len(data)
            # Running the decoder to its end makes it check its checksum.
            if self._decoded > self.nbytes or (self._decoded == self.nbytes and any(map(len, self._rest))):
                raise ValueError("its data is longer than its shape")
        except MemoryError:
            raise
        except Exception as error:
            self._held, self._decoded = [], self.nbytes
            raise DamagedTensorError(self, cause(error)) from error
        return self._held[-1]
