"""The subset of HDF5 that JLD2 writes, parsed directly.

h5py cannot serve here: it has no way to read JLD2's type attributes short of following C pointers, and from HDF5 2.0
on it rejects every compressed array.
"""

import bz2
import math
import mmap
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import zstandard

from nestsave.errors import UnsupportedTypeError
from nestsave.formats.interface import truncated
from nestsave.formats.unwinding import Call, unwind
from nestsave.limits import EXPANSION
from nestsave.packing import require
from nestsave.store.identify import HDF5
from nestsave.tensors.dtypes import Shape

INTEGER, FLOAT, STRING, BITFIELD, OPAQUE, COMPOUND, REFERENCE, VARIABLE = 0, 1, 3, 4, 5, 6, 7, 9
_PROPERTY_BYTES = {INTEGER: 4, FLOAT: 12, STRING: 0, BITFIELD: 4, REFERENCE: 0}
_SPACE, _LINK_INFO, _DATATYPE, _LINK, _LAYOUT, _FILTERS, _ATTRIBUTE, _CONTINUATION = 1, 2, 3, 6, 8, 11, 12, 16
_DEFLATE, _SHUFFLE, _BZIP2, _ZSTD = 1, 2, 307, 32015
_BASE = 512
_UNDEFINED = 2**64 - 1


class Cursor:
    def __init__(self, data: memoryview, at: int = 0) -> None:
        self.data, self.at = data, at

    def take(self, count: int) -> memoryview:
        self.at += count
        require(self.at <= len(self.data), "a structure runs past its end")
        return self.data[self.at - count : self.at]

    def reads(self, expected: bytes) -> bool:
        return bytes(self.take(len(expected))) == expected

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def name(self) -> str:
        start = self.at
        while self.number(1):
            pass
        return str(self.data[start : self.at - 1], "utf-8")


class Datatype(NamedTuple):
    kind: int
    size: int
    bits: int = 0
    members: tuple[tuple[str, int, "Datatype"], ...] = ()  # name, offset and type; or the base of a variable length
    address: int = 0  # of the committed datatype, whose attributes say what Julia calls it


class Data(NamedTuple):
    """An attribute's or a dataset's elements."""

    datatype: Datatype
    shape: Shape | None  # None if there are no elements
    stored: memoryview
    filters: tuple[int, ...] = ()

    @property
    def nbytes(self) -> int:
        return 0 if self.shape is None else math.prod(self.shape) * self.datatype.size

    def elements(self) -> Iterator[memoryview]:
        data, size = self.decoded(), self.datatype.size
        return (data[at : at + size] for at in range(0, len(data), size or 1))

    def decoded(self) -> memoryview:
        data, limit = self.stored, self.nbytes + 1024
        for code in reversed(self.filters):
            if code == _SHUFFLE:
                data = memoryview(np.frombuffer(data, np.uint8).reshape(self.datatype.size, -1).T.tobytes())
            elif code == _ZSTD:
                require(zstandard.frame_content_size(data) <= limit, "it decompresses to more than its shape")
                data = memoryview(zstandard.decompress(data, limit))
            else:
                decoder = zlib.decompressobj() if code == _DEFLATE else bz2.BZ2Decompressor()
                data = memoryview(decoder.decompress(data, limit))
                require(decoder.eof, "its compressed data does not end where it should")
        require(len(data) == self.nbytes, "its data does not fit its shape")
        return data


@dataclass
class Object:
    """A group, a dataset or a committed datatype."""

    messages: dict[int, tuple[int, memoryview]] = field(default_factory=dict)  # the flags and the body, by type
    attributes: dict[str, memoryview] = field(default_factory=dict)
    links: dict[str, int | None] = field(default_factory=dict)  # None for a soft or external one

    @property
    def is_dataset(self) -> bool:
        return _SPACE in self.messages

    @property
    def is_datatype(self) -> bool:
        return _DATATYPE in self.messages and not self.is_dataset


class Container:
    def __init__(self, data: mmap.mmap) -> None:
        if len(data) < _BASE + 48:
            raise truncated(len(data), _BASE + 48)
        self._data, self.nbytes = memoryview(data)[_BASE:], len(data)
        cursor = Cursor(self._data)
        require(cursor.reads(HDF5) and tuple(cursor.take(4)[:3]) in ((2, 8, 8), (3, 8, 8)), "no superblock")
        _, _, length, self.root = (cursor.number(8) for _ in range(4))
        if length > len(data):
            raise truncated(len(data), length)
        self._objects: dict[int, Object] = {}
        self._datatypes: dict[int, Datatype] = {}
        self._heaps: dict[int, dict[int, memoryview]] = {}

    def object(self, address: int) -> Object:
        if address not in self._objects:
            found = Object()
            for kind, flags, body in self._messages(address):
                if kind == _LINK:
                    found.links.update([_link(Cursor(body))])
                elif kind == _ATTRIBUTE:
                    found.attributes[Cursor(body, 8 + (body[0] == 3)).name()] = body
                else:
                    found.messages[kind] = flags, body
            if _LINK_INFO in found.messages:
                body = found.messages[_LINK_INFO][1]
                if Cursor(body, 2 + 8 * (body[1] & 1)).number(8) != _UNDEFINED:
                    raise UnsupportedTypeError("another HDF5 tool has changed this group; save it again with JLD2")
            require(found.messages or found.links, "an object is empty")
            self._objects[address] = found
        return self._objects[address]

    def _messages(self, address: int) -> Iterator[tuple[int, int, memoryview]]:
        cursor = Cursor(self._data, address)
        require(cursor.reads(b"OHDR\2"), "an object has no header")
        flags = cursor.number(1)
        cursor.take(16 * bool(flags & 0x20) + 4 * bool(flags & 0x10))
        chunks, seen = [cursor.take(cursor.number(1 << (flags & 3)))], set[int]()
        for chunk in chunks:
            cursor = Cursor(chunk)
            while cursor.at + 4 + 2 * bool(flags & 4) <= len(chunk):
                kind, size, own_flags = cursor.number(1), cursor.number(2), cursor.number(1)
                cursor.take(2 * bool(flags & 4))
                body = cursor.take(size)
                if kind == _CONTINUATION:
                    start, length = Cursor(body).number(8), Cursor(body, 8).number(8)
                    more = Cursor(self._data, start).take(length)
                    require(Cursor(more).reads(b"OCHK") and start not in seen, "an object's header is broken")
                    seen.add(start)
                    chunks.append(more[4:-4])
                elif kind:
                    yield kind, own_flags, body

    def committed(self, address: int) -> Datatype:
        if address not in self._datatypes:
            body = self.object(address).messages[_DATATYPE][1]
            self._datatypes[address] = unwind(_datatype(Cursor(body)))._replace(address=address)
        return self._datatypes[address]

    def _datatype(self, body: memoryview, is_shared: int) -> Datatype:
        return self.committed(Cursor(body, 2).number(8)) if is_shared else unwind(_datatype(Cursor(body)))

    def attribute(self, owner: Object, name: str) -> Data | None:
        if name not in owner.attributes:
            return None
        cursor = Cursor(owner.attributes[name])
        version, flags, *sizes = (cursor.number(width) for width in (1, 1, 2, 2, 2))
        cursor.take(version == 3)
        _, datatype, space = map(cursor.take, sizes)
        data = Data(self._datatype(datatype, flags & 1), _shape(space), cursor.data)
        return data._replace(stored=cursor.take(data.nbytes))

    def data(self, dataset: Object) -> Data:
        flags, body = dataset.messages[_DATATYPE]
        data = Data(self._datatype(body, flags & 2), _shape(dataset.messages[_SPACE][1]), self._data[:0])
        if not data.nbytes:
            return data
        cursor = Cursor(dataset.messages[_LAYOUT][1])
        version, layout = cursor.number(1), cursor.number(1)
        if version in (3, 4) and layout < 2:
            cursor = Cursor(cursor.take(cursor.number(2))) if layout == 0 else Cursor(self._data, cursor.number(8))
            return data._replace(stored=cursor.take(data.nbytes))
        flags, rank, width = cursor.take(3)
        chunk = tuple(cursor.number(width) for _ in range(rank)) if (version, layout) == (4, 2) else ()
        if chunk[:-1] != data.shape or cursor.number(1) != 1:
            raise UnsupportedTypeError("it is stored in several chunks; save it again without the chunk option")
        length, skipped = (cursor.number(8), cursor.number(4)) if flags & 2 else (data.nbytes, 0)
        codes = _filters(Cursor(dataset.messages[_FILTERS][1])) if _FILTERS in dataset.messages else []
        filters = tuple(code for at, code in enumerate(codes) if not skipped >> at & 1)
        if unknown := set(filters) - {_DEFLATE, _SHUFFLE, _BZIP2, _ZSTD}:
            raise UnsupportedTypeError(f"it uses the HDF5 filter {min(unknown)}; save it again with deflate or zstd")
        require(data.nbytes <= length * EXPANSION << 8 * (_BZIP2 in filters), "it claims an impossible expansion")
        return data._replace(stored=Cursor(self._data, cursor.number(8)).take(length), filters=filters)

    def variable(self, element: memoryview, width: int = 1) -> memoryview:
        """The bytes of an element of variable length, which lie in a global heap."""
        cursor = Cursor(element)
        count, address, number = cursor.number(4), cursor.number(8), cursor.number(4)
        if not count:
            return element[:0]
        if address not in self._heaps:
            cursor = Cursor(self._data, address)
            require(cursor.reads(b"GCOL\1\0\0\0"), "a heap has no header")
            stop, heap = address + cursor.number(8), {}
            while cursor.at + 16 <= stop and (key := cursor.number(8) & 0xFFFF):
                heap[key] = cursor.take(cursor.number(8))
                cursor.at += -len(heap[key]) % 8
            self._heaps[address] = heap
        return Cursor(self._heaps[address][number]).take(count * width)


def _link(cursor: Cursor) -> tuple[str, int | None]:
    flags = cursor.take(2)[1]
    is_hard = not cursor.number(bool(flags & 8))
    cursor.take(8 * bool(flags & 4) + bool(flags & 16))
    name = str(cursor.take(cursor.number(1 << (flags & 3))), "utf-8")
    return name, cursor.number(8) if is_hard else None


def _shape(body: memoryview) -> Shape | None:
    cursor = Cursor(body)
    version, rank, _, kind = cursor.take(4)
    require(version == 2, "a dataspace has an unknown version")
    return None if kind == 2 else tuple(cursor.number(8) for _ in range(rank))


def _filters(cursor: Cursor) -> list[int]:
    version, count = cursor.take(2)
    require(version == 2, "a list of filters has an unknown version")
    codes = []
    for _ in range(count):
        codes.append(cursor.number(2))
        name_length, _, value_count = cursor.number(2 * (codes[-1] >= 256)), cursor.number(2), cursor.number(2)
        cursor.take(name_length + 4 * value_count)
    return codes


def _datatype(cursor: Cursor) -> Call:
    first, bits, size = cursor.number(1), cursor.number(3), cursor.number(4)
    kind, members = first & 15, []
    if kind == COMPOUND and first >> 4 >= 3:
        for _ in range(bits & 0xFFFF):
            name, width = cursor.name(), max(-(-size.bit_length() // 8), 1)
            # Some versions of JLD2 write four bytes where HDF5 asks for three. No datatype starts with a zero.
            offset = cursor.number(width + (width == 3 and not cursor.data[cursor.at + 3]))
            members.append((name, offset, (yield _datatype(cursor))))
            require(offset + members[-1][2].size <= size, "a field lies outside its structure")
    elif kind == VARIABLE:
        members.append(("", 0, (yield _datatype(cursor))))
    elif kind == OPAQUE or kind in _PROPERTY_BYTES:
        cursor.take(bits & 0xFF if kind == OPAQUE else _PROPERTY_BYTES[kind])
    else:
        raise UnsupportedTypeError(f"it has an HDF5 datatype of class {kind}, which JLD2 does not write")
    return Datatype(kind, size, bits, tuple(members))
