"""A writer that checks nothing, for files that the library would not write. It imports nothing from the library."""

import copy
import itertools
import struct
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import zstandard
from xxhash import xxh3_128_digest as checksum

from tools.vectors.messagepack import Style, pack
from tools.vectors.twins import Node, Tensor

ABSENT = object()
_TABLES = ("schema", "nodes", "index")
_COLUMNS = {"file": "I", "offset": "Q", "stored": "I", "padded": "I", "length": "I", "codec": "B", "shuffle": "B"}
_COLUMNS |= {"checksum": "16s", "stored_checksum": "16s"}

# The columns of one row, and `data`: the stored bytes. Without an `offset`, the writer finds it a place.
Block = dict[str, Any]


def plain(value: Any) -> Node:
    return Node("value", "plain", "", value)


def tensor(row: Any, kind: str = "") -> Node:
    return Node("tensor", kind, "", row)


def sequence(count: Any, kind: str = "list") -> Node:
    return Node("sequence", kind, "", count)


def mapping(keys: Any) -> Node:
    return Node("map", "dict", "", keys)


def values(items: dict[Any, Any]) -> list[Node]:
    return [mapping(list(items)), *map(plain, items.values())]


def tuple_key(*members: Any) -> list[Any]:
    return ["builtin", "builtins.tuple", list(members)]


def nested_key(depth: int) -> Any:
    return tuple_key(nested_key(depth - 1)) if depth else 0


def structure(size: Any, *fields: Any, aligned: Any = False) -> dict[str, Any]:
    return {"fields": list(fields), "size": size, "aligned": aligned}


def nested_dtype(depth: int) -> Any:
    return structure(1, ["a", nested_dtype(depth - 1), 0]) if depth else "uint8"


def block(raw: bytes, data: bytes | None = None, **columns: Any) -> Block:
    data = raw if data is None else data
    sizes = {"stored": len(data), "padded": len(data), "length": len(raw)}
    checksums = {"checksum": checksum(raw), "stored_checksum": checksum(data)}
    return {"data": data, "file": 0, "codec": 0, "shuffle": 0, **sizes, **checksums, **columns}


def zstd_block(raw: bytes, width: int = 0, padding: int = 0, **options: Any) -> Block:
    decoded = raw + bytes(padding)
    content = b"".join(decoded[j::width] for j in range(width)) if width else decoded
    return block(
        raw, zstandard.ZstdCompressor(**options).compress(content), codec=1, shuffle=width, padded=len(decoded)
    )


def frame_of_zeros(declared: int, runs: Sequence[int]) -> bytes:
    """A Zstandard frame with a window of 128 KiB, and a run-length block for each of `runs`."""
    headers = (length << 3 | 2 | (number == len(runs)) for number, length in enumerate(runs, 1))
    return struct.pack("<IBBI", 0xFD2FB528, 0x80, 7 << 3, declared) + struct.pack(f"<{len(runs)}I", *headers)


def data_file(name: Any, data: bytes) -> list[Any]:
    return [name, len(data), data[496:512]]


@dataclass(frozen=True)
class Draft:
    """A file's contents and layout. By default it is what a minimal writer makes."""

    state: Sequence[Node]
    tensors: Sequence[Tensor] = ()  # one for each row
    metadata: Sequence[Node] = (mapping([]),)
    blocks: Sequence[Block] | None = None
    starts: Sequence[int] | None = None
    pieces: Sequence[Any] = ()
    files: Sequence[Any] = ()
    beside: dict[str, bytes] = field(default_factory=dict)  # the other files in its directory
    order: Sequence[str | int] | None = None  # of the tables by name, and the blocks by row
    gap: bytes = b""  # around each part
    style: Style = "shortest"
    spare_types: Sequence[Any] = ()  # these come first after type 0
    edits: dict[str, Any] = field(default_factory=dict)  # new values, by paths such as "index/forms/0/1"
    header: dict[int, bytes] = field(default_factory=dict)  # new bytes by offset, which the digest covers

    def _runs(self) -> list[bytes]:
        in_pieces = [entry[0] for entry in self.pieces]
        return [b"" if row in in_pieces else tensor.data for row, tensor in enumerate(self.tensors)]

    def _blocks(self) -> Sequence[Block]:
        return [block(run) for run in self._runs() if run] if self.blocks is None else self.blocks

    def features(self) -> list[str]:
        used = (any(block["codec"] for block in self._blocks()), self.files, self.pieces)
        return list(itertools.compress(("zstd", "data-files", "pieces"), used))

    def _tables(self, blocks: list[Block]) -> dict[str, bytes]:
        schema, nodes = [["value", "plain", "", [], []], *self.spare_types], {}
        for name, tree in (("state", self.state), ("metadata", self.metadata)):
            types = [[*node[:3], list(node.fields), list(node.attributes)] for node in tree]
            for entry in types:
                if entry not in schema:
                    schema.append(entry)
            nodes[name] = [list(map(schema.index, types)), [node.payload for node in tree]]
        runs = self._runs()
        ends = itertools.accumulate(map(len, runs))
        starts = self.starts or [end - len(run) if run else 0 for run, end in zip(runs, ends)]
        index = {
            "features": self.features(),
            "forms": [[dtype, shape] for dtype, shape, _ in self.tensors],
            "tensors": {"form": _column("I", range(len(starts))), "start": _column("Q", starts)},
            "blocks": {name: _column(code, [row.get(name, 0) for row in blocks]) for name, code in _COLUMNS.items()},
            "files": self.files,
            "pieces": self.pieces,
        }
        tables = copy.deepcopy({"schema": schema, "nodes": nodes, "index": index})
        for path, value in self.edits.items():
            _edit(tables, path, value)
        return {name: pack(table, self.style) for name, table in tables.items()}

    def encode(self) -> bytes:
        blocks = [dict(block) for block in self._blocks()]
        tables = self._tables(blocks)  # only for their lengths, which the blocks' offsets do not change
        data, places = bytearray(512) + self.gap, {}
        for part in self.order or (*range(len(blocks)), *_TABLES):
            if isinstance(part, str):
                places[part] = len(data)
                data += tables[part] + self.gap
            elif "offset" not in blocks[part]:
                blocks[part]["offset"] = len(data)
                data += blocks[part]["data"] + self.gap
        head = b"\x89NEST\r\n\x1a" + struct.pack("<QQ", 1, len(data))
        taken = [range(512), *(range(b["offset"], b["offset"] + b["stored"]) for b in blocks if not b["file"])]
        for name, table in self._tables(blocks).items():
            data[places[name] : places[name] + len(table)] = table
            taken.append(range(places[name], places[name] + len(table)))
            head += struct.pack("<QQ16s", places[name], len(table), checksum(table))
        data[:136] = head + checksum(bytes(x for at, x in enumerate(data) if not any(at in part for part in taken)))
        return with_header(bytes(data), self.header)


def with_header(file: bytes, changes: dict[int, bytes]) -> bytes:
    """A file with new bytes at some offsets of its header, and the right digest."""
    head = bytearray(file[:496])
    for offset, data in changes.items():
        head[offset : offset + len(data)] = data
    return bytes(head) + checksum(head) + file[512:]


def _column(code: str, values: Sequence[Any]) -> bytes:
    return b"".join(struct.pack("<" + code, value) for value in values)


def _edit(tables: Any, path: str, value: Any) -> None:
    *steps, last = (int(step) if step.isdigit() else step for step in path.split("/"))
    for step in steps:
        tables = tables[step]
    if value is ABSENT:
        del tables[last]
    else:
        tables[last] = value(tables[last]) if callable(value) else value
