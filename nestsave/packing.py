"""MessagePack as the tables use it: with integers of any size, and any string that Python can hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from nestsave.errors import CorruptFileError, NestsaveError
from nestsave.text import plain

_BIG_INTEGER = 1


def pack(value: Any) -> bytes:
    try:
        return msgpack.packb(value, default=_pack_integer)
    except UnicodeEncodeError:  # an error handler doubles the cost of every string, so it is the second try
        return msgpack.packb(value, default=_pack_integer, unicode_errors="surrogatepass")


def unpack(data: Any) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpack_integer, unicode_errors="surrogatepass")


def _pack_integer(value: int) -> Any:
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))


def _unpack_integer(code: int, data: bytes) -> int:
    require(code == _BIG_INTEGER, f"unknown extension type {code}")
    return int.from_bytes(data, "big", signed=True)


def require(condition: object, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


@contextmanager
def parsing(part: str) -> Iterator[None]:
    """Whatever goes wrong while interpreting a part of a file, the cause is that the part is invalid."""
    try:
        yield
    except (NestsaveError, MemoryError, OSError):
        raise
    except Exception as error:
        raise CorruptFileError(f"{part} is invalid: {plain(str(error) or type(error).__name__)}") from error
