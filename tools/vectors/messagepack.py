"""MessagePack with a choice of encodings, including those that no ordinary packer makes."""

import struct
from typing import Any, Literal, NamedTuple

import msgpack

# "widest" gives every length 32 bits and every integer 64.
Style = Literal["shortest", "widest"]


class Raw(NamedTuple):
    """Bytes that go into the output as they are."""

    data: bytes


class Binary32(float):
    """A float to encode in four bytes."""


def pack(value: Any, style: Style = "shortest") -> bytes:
    def start(widest: int, length: int, shortest: bytes) -> bytes:
        return struct.pack(">BI", widest, length) if style == "widest" else shortest

    match value:
        case Raw():
            return value.data
        case Binary32():
            return struct.pack(">Bf", 0xCA, value)
        case list() | tuple():
            head = start(0xDD, len(value), msgpack.Packer().pack_array_header(len(value)))
            return head + b"".join(pack(inner, style) for inner in value)
        case dict():
            head = start(0xDF, len(value), msgpack.Packer().pack_map_header(len(value)))
            return head + b"".join(pack(inner, style) for item in value.items() for inner in item)
        case str() | bytes() if style == "widest":
            data = value.encode(errors="surrogatepass") if isinstance(value, str) else value
            return struct.pack(">BI", 0xDB if isinstance(value, str) else 0xC6, len(data)) + data
        case bool():
            pass
        case int() if not -(2**63) <= value < 2**64:
            length = value.bit_length() // 8 + (1 if style == "shortest" else 3)
            return msgpack.packb(msgpack.ExtType(1, value.to_bytes(length, "big", signed=True)))
        case int() if style == "widest" and value < 2**63:
            return struct.pack(">Bq", 0xD3, value)
    return msgpack.packb(value, unicode_errors="surrogatepass")
