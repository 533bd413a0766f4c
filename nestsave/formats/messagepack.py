"""Parse a mapped MessagePack document, leaving its binary values where they lie."""

import mmap
from collections.abc import Callable
from typing import Any

import msgpack

from nestsave.formats.interface import truncated
from nestsave.formats.unwinding import Call, each, unwind
from nestsave.packing import require

_LENGTH_BYTES = {0xC4: 1, 0xC5: 2, 0xC6: 4, 0xC7: 1, 0xC8: 2, 0xC9: 4}  # of binaries, then of extensions
_FIRST_EXTENSION = 0xC7
_MAPS = frozenset((*range(0x80, 0x90), 0xDE, 0xDF))
_ARRAYS = frozenset((*range(0x90, 0xA0), 0xDC, 0xDD))
_NUMBERS = frozenset((*range(0x80), *range(0xCA, 0xD4), *range(0xE0, 0x100)))
_READ_AHEAD = 4096


class _Cursor:
    def __init__(self, data: memoryview, at: int) -> None:
        self._data, self._at = data, at

    def read(self, count: int) -> bytes:
        self._at += count
        return bytes(self._data[self._at - count : self._at])


class Document:
    """The hooks are those of `msgpack.unpackb`. A binary value arrives as a memoryview, or else as bytes."""

    def __init__(
        self,
        data: mmap.mmap | memoryview | bytes,
        on_map: Callable[[dict[Any, Any]], Any] = dict,
        on_extension: Callable[[int, Any], Any] = msgpack.ExtType,
    ) -> None:
        self._data, self._on_map, self._on_extension = memoryview(data), on_map, on_extension
        self._seek(0)

    def parse(self) -> Any:
        try:
            value = unwind(self._value())
        except msgpack.OutOfData:
            raise truncated(len(self._data), len(self._data) + 1) from None
        require(self._position() == len(self._data), "stray bytes follow its end")
        return value

    def _seek(self, position: int) -> None:
        self._start = position
        self._unpacker = msgpack.Unpacker(
            _Cursor(self._data, position),
            read_size=_READ_AHEAD,
            max_buffer_size=min(max(len(self._data), _READ_AHEAD), 2**31 - 1),
            strict_map_key=False,
            object_hook=self._on_map,
            ext_hook=self._on_extension,
        )

    def _position(self) -> int:
        return self._start + self._unpacker.tell()

    def _tag(self, position: int) -> int:
        if position >= len(self._data):
            raise truncated(len(self._data), position + 1)
        return self._data[position]

    def _value(self) -> Call:
        start = self._position()
        tag = self._tag(start)
        if tag in _MAPS:
            items = yield each(self._value() for _ in range(2 * self._unpacker.read_map_header()))
            found = dict(zip(items[::2], items[1::2]))
            require(2 * len(found) == len(items), "a key is repeated")
            return self._on_map(found)
        if tag in _ARRAYS:
            count = self._unpacker.read_array_header()
            if not count or self._tag(self._position()) not in _NUMBERS:
                return (yield each(self._value() for _ in range(count)))
            self._seek(start)  # a list of numbers can be long, and the library is far quicker
        if tag not in _LENGTH_BYTES:
            return self._unpacker.unpack()
        first = start + 1 + _LENGTH_BYTES[tag]
        stop = first + (tag >= _FIRST_EXTENSION) + int.from_bytes(self._data[start + 1 : first], "big")
        if stop > len(self._data):
            raise truncated(len(self._data), stop)
        self._seek(stop)
        if tag < _FIRST_EXTENSION:
            return self._data[first:stop]
        return self._on_extension(self._data[first], self._data[first + 1 : stop])


def owned(value: Any) -> Any:
    """For a map's member that turned out to be no tensor's data."""
    if type(value) is list:
        return [bytes(member) if type(member) is memoryview else member for member in value]
    return bytes(value) if type(value) is memoryview else value
