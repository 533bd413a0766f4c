"""The 512-byte user block that locates and checks everything else."""

import struct
from dataclasses import dataclass
from typing import NamedTuple

from xxhash import xxh3_128_digest

from nestsave import limits
from nestsave.errors import CorruptFileError, NestsaveError
from nestsave.store import identify

SIZE = 512
MAGIC = b"\x89NEST\r\n\x1a"
VERSION = 1
TABLES = ("schema", "nodes", "index")
_LAYOUT = struct.Struct("<8sQQ" + "QQ16s" * len(TABLES) + "16s360x")


class Table(NamedTuple):
    offset: int
    length: int
    checksum: bytes


@dataclass(frozen=True)
class Header:
    length: int
    tables: tuple[Table, ...]
    rest_checksum: bytes  # of all bytes outside the header, the tables and the blocks

    def encode(self) -> bytes:
        places = (field for table in self.tables for field in table)
        body = _LAYOUT.pack(MAGIC, VERSION, self.length, *places, self.rest_checksum)
        return body + xxh3_128_digest(body)

    @property
    def digest(self) -> bytes:
        """Identifies the whole file, since each checksum in it is covered by one above it."""
        return self.encode()[-16:]


def digest_in(head: bytes) -> bytes:
    """The digest of a file whose header is whole, or nothing."""
    digest = head[_LAYOUT.size : SIZE]
    return digest if xxh3_128_digest(head[: _LAYOUT.size]) == digest else b""


def decode(head: bytes, file_length: int | None, name: str = "FILE") -> Header:
    if not head or not MAGIC.startswith(head[: len(MAGIC)]):
        raise CorruptFileError(identify.explain(head, name))
    if len(head) < SIZE:
        raise CorruptFileError(f"the file is truncated inside its header, at {len(head)} bytes; copy it again")
    if not digest_in(head):
        raise CorruptFileError("the header is damaged (its checksum does not match)")
    _, version, length, *places, rest_checksum = _LAYOUT.unpack_from(head)
    if version != VERSION:
        raise NestsaveError(f"the file has format version {version}, and this release reads {VERSION}; upgrade it")
    if file_length is not None and length != file_length:
        raise CorruptFileError(_explain_length(head, length, file_length))
    tables = tuple(Table(*places[at : at + 3]) for at in range(0, len(places), 3))
    end = SIZE
    for table, name in sorted(zip(tables, TABLES)):
        limits.check(f"the size of /{name}", table.length, limits.TABLE_BYTES)
        if table.offset < end or table.offset + table.length > length:
            raise CorruptFileError(f"the header puts /{name} outside the file, or over another part")
        end = table.offset + table.length
    if (found := Header(length, tables, rest_checksum)).encode() != head[:SIZE]:
        raise CorruptFileError("the header's reserved bytes are not zero")
    return found


def _explain_length(head: bytes, expected: int, found: int) -> str:
    superblock = head[SIZE:]
    # HDF5 tools keep our header and update their own record of the file's length.
    at = 40 if superblock[8:9] == b"\0" else 28
    if superblock.startswith(identify.HDF5) and int.from_bytes(superblock[at : at + 8], "little") == found:
        return "another HDF5 tool (such as h5repack or h5py) rewrote this file; use the original, or read it with h5py"
    if found < expected:
        return f"the file is truncated: it has {found:,} of {expected:,} bytes; copy or download it again"
    return f"the file has {found - expected:,} stray bytes after its end; copy or download it again"
