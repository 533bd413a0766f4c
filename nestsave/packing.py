"""MessagePack as the tables use it: with integers of any size, and any string that Python can hold."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import msgpack
import numpy as np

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
    """`pack(value)` in parts, so that a caller can stop early.

    Its long arrays lie inside `levels` containers. One of counts may be a NumPy vector.
    """
    packer = msgpack.Packer()
    if isinstance(value, dict):
        yield packer.pack_map_header(len(value))
        for key, inner in value.items():
            yield pack(key)
            yield from pack_in_runs(inner, levels - 1)
        return
    yield packer.pack_array_header(len(value))
    if isinstance(value, np.ndarray):
        # An integer up to 127 is its own encoding.
        yield value.astype(np.uint8).tobytes() if value.max() < 128 else b"".join(map(packer.pack, value.tolist()))
        return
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
            data,
            ext_hook=_unpack_integer,
            object_pairs_hook=_unpack_map,
            unicode_errors="surrogatepass",
            max_array_len=limits.NODES,
        )
    except ValueError as error:
        if "max_array_len" in str(error):
            limits.check("the number of nodes or other entries", int(str(error).split()[0]), limits.NODES)
        raise


def check_payload(value: Any) -> None:
    """Refuse timestamps, which msgpack reads unasked."""
    pending = [value]
    while pending:
        value = pending.pop()
        require(type(value) is not msgpack.Timestamp, "unknown extension type -1")
        if type(value) is dict:
            pending += value.values()
        elif type(value) is list:
            pending += value


def _pack_integer(value: int) -> Any:
    return msgpack.ExtType(_BIG_INTEGER, value.to_bytes(value.bit_length() // 8 + 1, "big", signed=True))


def _unpack_integer(code: int, data: bytes) -> int:
    require(code == _BIG_INTEGER, f"unknown extension type {code}")
    value = int.from_bytes(data, "big", signed=True)
    require(not -(1 << 63) <= value < 1 << 64, "a small integer has the extension type of a large one")
    return value


def _unpack_map(pairs: list[tuple[Any, Any]]) -> dict[str, Any]:
    entries = {name: value for name, value in pairs if type(name) is str}
    require(len(entries) == len(pairs), "the name of an entry is repeated, or is not a string")
    return entries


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
