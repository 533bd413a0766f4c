"""MessagePack as the tables use it: with integers of any size, and any string that Python can hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack

from nestsave import limits
from nestsave.errors import CorruptFileError, NestsaveError
from nestsave.text import plain

_BIG_INTEGER = 1
_RUN = 512


def pack(value: Any) -> bytes:
    try:
        return msgpack.packb(value, default=_pack_integer)
    except UnicodeEncodeError:  # an error handler doubles the cost of every string, so it is the second try
        return msgpack.packb(value, default=_pack_integer, unicode_errors="surrogatepass")


def pack_in_runs(value: Any, levels: int) -> Iterator[bytes]:
    """`pack(value)` in parts, so that a caller can stop early. Its long arrays lie inside `levels` containers."""
    packer = msgpack.Packer()
    if isinstance(value, dict):
        yield packer.pack_map_header(len(value))
        for key, inner in value.items():
            yield pack(key)
            yield from pack_in_runs(inner, levels - 1)
        return
    yield packer.pack_array_header(len(value))
    if levels:
        for inner in value:
            yield from pack_in_runs(inner, levels - 1)
        return
    for start in range(0, len(value), _RUN):
        run = value[start : start + _RUN]
        yield pack(run)[len(packer.pack_array_header(len(run))) :]


def unpack(data: Any) -> Any:
    # msgpack allocates each array as soon as it reads its length. Skipping first shows that the entries are there.
    walker = msgpack.Unpacker(max_buffer_size=len(data) + 1)
    walker.feed(data)
    try:
        walker.skip()
    except msgpack.OutOfData:
        raise ValueError("it ends inside a value") from None
    del walker
    try:
        return msgpack.unpackb(
            data, ext_hook=_unpack_integer, unicode_errors="surrogatepass", max_array_len=limits.NODES
        )
    except ValueError as error:
        if "max_array_len" in str(error):
            limits.check("the number of nodes or other entries", int(str(error).split()[0]), limits.NODES)
        raise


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
