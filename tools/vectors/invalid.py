"""Files that a reader must refuse. Each is a valid file with one thing changed, and has right checksums otherwise."""

import struct
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tools.vectors.drafts import (
    ABSENT,
    Draft,
    block,
    data_file,
    frame_of_zeros,
    mapping,
    nested_dtype,
    nested_key,
    plain,
    sequence,
    structure,
    tensor,
    tuple_key,
    values,
    with_header,
    zstd_block,
)
from tools.vectors.manifest import Made, Recipe
from tools.vectors.messagepack import Raw, pack
from tools.vectors.twins import Node, Tensor

RECIPES: dict[str, Recipe] = {}

_RAW = bytes(range(4)) * 16
_BASE = Draft([mapping(["w", "step"]), tensor(0), plain(7)], [Tensor("int16", [32], _RAW)])
_DATA = Draft([plain(None)], blocks=[block(_RAW)], order=[0, "schema", "nodes", "index"], gap=b"rest").encode()
_NAME = "blocks.nestdata"
_SLICE = Node("record", "slice", "", None, ("start", "stop", "step"))
_ROOT = replace(_BASE, blocks=[block(_RAW, file=1, offset=516)], files=[data_file(_NAME, _DATA)], beside={_NAME: _DATA})


def _in_section(section: int) -> Callable[..., None]:
    def case(
        name: str, reason: str, draft: Draft = _BASE, damage: Callable[[bytes], bytes] = bytes, check: str = "read"
    ) -> None:
        facts = {"reason": reason, "section": section, "check": check}
        RECIPES[f"invalid/{name}"] = lambda: Made(
            {"root.nest": damage(draft.encode()), **draft.beside}, {"root.nest": facts}
        )

    return case


def _edited(path: str, value: Any, draft: Draft = _BASE) -> Draft:
    return replace(draft, edits={path: value})


def _tree(*nodes: Node) -> Draft:
    return Draft(nodes)


def _typed(*entry: Any) -> Draft:
    return replace(_BASE, spare_types=[list(entry)])


def _keyed(*keys: Any) -> Draft:
    return Draft([mapping(list(keys)), *map(plain, range(len(keys)))])


def _blocks(*blocks: dict[str, Any]) -> Draft:
    return replace(_BASE, blocks=blocks)


def _form(dtype: Any, shape: Any = (0,), data: bytes = b"") -> Draft:
    return Draft([tensor(0)], [Tensor(dtype, shape, data)])


def _flipped(at: int) -> Callable[[bytes], bytes]:
    return lambda file: file[:at] + bytes([file[at] ^ 1]) + file[at:][1:]


def _replaced(old: bytes, new: bytes) -> Callable[[bytes], bytes]:
    return lambda file: file.replace(old, new)


def _u64(number: int) -> bytes:
    return struct.pack("<Q", number)


def _header() -> None:
    case = _in_section(2)

    def overlap(file: bytes) -> bytes:
        offset, length = struct.unpack_from("<QQ", file, 56)
        return with_header(file, {56: _u64(file.index(file[offset : offset + length]))})[:offset]

    def with_own_length(file: bytes) -> bytes:
        return with_header(file, {16: _u64(len(file))})

    nodes = pack({"state": [[0], [None]], "metadata": [[1], [[]]]})
    holder = replace(_tree(plain(None)), order=["schema", "index", "nodes"], edits={"index/x.copy": nodes})
    in_header = replace(holder, edits={}, header={136: nodes})
    case("empty-file", "The file has no bytes.", damage=lambda _: b"")
    case("short-header", "The file ends inside its header.", damage=lambda file: file[:511])
    case("magic", "The magic is wrong.", replace(_BASE, header={1: b"M"}))
    case("digest", "The digest is wrong.", damage=_flipped(511))
    case("header-not-zero", "Byte 495 of the header is not zero.", replace(_BASE, header={495: b"\1"}))
    case(
        "truncated",
        "The last byte, which is in the rest, is missing.",
        replace(_BASE, gap=b"\0"),
        lambda file: file[:-1],
    )
    case(
        "stated-length",
        "The stated length is one too many.",
        damage=lambda file: with_header(file, {16: _u64(len(file) + 1)}),
    )
    case("trailing-byte", "The file is longer than its stated length.", damage=lambda file: file + b"\0")
    case(
        "table-past-end",
        "The index ends after the file.",
        damage=lambda file: with_header(file, {96: _u64(_u64_at(file, 96) + 1)}),
    )
    case(
        "table-in-header",
        "The nodes lie in the header.",
        in_header,
        lambda file: with_own_length(with_header(file, {56: _u64(136)})[: -len(nodes)]),
    )
    case("tables-overlap", "The nodes lie inside the index.", holder, lambda file: with_own_length(overlap(file)))
    case("schema-checksum", "The schema does not have its checksum.", damage=_replaced(b"dict", b"x.ab"))
    case("nodes-checksum", "The nodes do not have their checksum.", damage=_replaced(b"step", b"stop"))
    case("index-checksum", "The index does not have its checksum.", _form(">i2"), _replaced(b">i2", b">u2"))
    case("block-checksum", "A block's raw bytes do not have its checksum.", _blocks(block(_RAW, checksum=bytes(16))))
    case(
        "stored-checksum",
        "A block's stored_checksum is wrong.",
        _blocks(block(_RAW, stored_checksum=bytes(16))),
        check="verify",
    )
    case(
        "padding-damaged",
        "A block's padding has changed.",
        _blocks(block(_RAW, _RAW + bytes(2))),
        _flipped(577),
        "verify",
    )
    unused = _blocks(block(_RAW), block(b"spare", checksum=bytes(16)))
    case("unused-block-checksum", "A block that is in no run does not have its checksum.", unused, check="verify")
    case("rest-checksum", "The rest does not have its checksum.", replace(_BASE, gap=b"rest"), _flipped(-1), "verify")
    for version in (0, 2):
        _in_section(12)(f"version-{version}", f"The version is {version}.", replace(_BASE, header={8: _u64(version)}))


def _u64_at(file: bytes, offset: int) -> int:
    return int.from_bytes(file[offset : offset + 8], "little")


def _tables() -> None:
    case = _in_section(3)

    def holding(data: bytes) -> Draft:
        return _tree(Node("value", "x.any", "", [Raw(data)]))

    for table in ("schema", "nodes", "index"):
        case(
            f"{table}-trailing-value",
            f"A second value follows the {table} table.",
            _edited(table, lambda t: Raw(pack(t) + b"\0")),
        )
    case("table-empty", "The schema has no bytes.", _edited("schema", Raw(b"")))
    case("table-unfinished", "The schema ends inside a value.", _edited("schema", lambda t: Raw(pack(t)[:-1])))
    case(
        "table-vast-array",
        "An array claims 40 million entries, and has none.",
        _edited("schema", Raw(b"\xdd\x02\x62\x5a\x00")),
    )
    case("unused-byte", "A value starts with C1, which MessagePack never uses.", holding(b"\xc1"))
    case("extension-type", "A payload has extension type 2.", holding(b"\xd4\x02\x00"))
    case("extension-small", "Extension type 1 holds 5, which MessagePack's integers can.", holding(b"\xd4\x01\x05"))
    case("entry-twice", "A MessagePack map has one key twice.", holding(b"\x82\xa1a\x01\xa1a\x02"))
    case("timestamp", "A payload has extension type -1, MessagePack's timestamp.", holding(b"\xd6\xff\0\0\0\0"))
    case("string-not-utf8", "A string has the byte FF.", _tree(plain(Raw(b"\xa1\xff"))))
    case("string-overlong", "A string has U+0000 in two bytes.", _tree(plain(Raw(b"\xa2\xc0\x80"))))
    case("entry-name-integer", "A MessagePack map has an integer as a key.", holding(pack({1: 2})))
    case("entry-name-bytes", "A MessagePack map has bytes as a key.", holding(pack({b"a": 2})))
    entries = ["nodes/state", "nodes/metadata", "index/tensors/start", "index/blocks/stored_checksum"]
    for path in entries + [f"index/{name}" for name in ("features", "forms", "tensors", "blocks", "files", "pieces")]:
        case(f"no-{path.replace('/', '-')}", f"The entry {path} is absent.", _edited(path, ABSENT))


def _schema() -> None:
    case = _in_section(4)
    case("schema-not-array", "The schema is a map.", _edited("schema", {}))
    case("schema-without-types", "The schema has no type 0.", _edited("schema", []))
    case("type-0", "Type 0 is not the plain value.", _edited("schema/0/1", "x.other"))
    case("type-short", "A type has four entries.", _typed("record", "record", "R", []))
    case("type-long", "A type has six entries.", _typed("record", "record", "R", [], [], []))
    case("core", "A type has an unknown core.", _typed("graph", "x.graph", "", [], []))
    case("kind-not-string", "A type's kind is an integer.", _typed("value", 1, "", [], []))
    case("name-not-string", "A type's name is nil.", _typed("value", "x.any", None, [], []))
    case("fields-not-array", "A type's fields are a string.", _typed("record", "record", "R", "ab", []))
    case("field-not-string", "A field's name is an integer.", _typed("record", "record", "R", [1], []))
    case("field-twice", "A field occurs twice.", _typed("record", "record", "R", ["a", "a"], []))
    case("attribute-twice", "An attribute occurs twice.", _typed("record", "record", "R", [], ["a", "a"]))
    case("sequence-with-field", "A sequence has a field.", _typed("sequence", "x.any", "", ["a"], []))
    case("value-with-attribute", "A value has an attribute.", _typed("value", "x.any", "", [], ["a"]))
    case("box-without-field", "A box has an attribute, but no field.", _typed("box", "x.any", "", [], ["a"]))


def _nodes() -> None:
    case = _in_section(5)
    case("nodes-not-map", "The nodes table is an array.", _edited("nodes", lambda table: list(table.values())))
    case("tree-long", "A tree has three arrays.", _edited("nodes/state", lambda tree: [*tree, []]))
    case("tree-uneven", "A tree has more payloads than types.", _edited("nodes/state/1", lambda column: [*column, 0]))
    case("types-not-array", "A tree's types are bytes.", _edited("nodes/state/0", bytes))
    case("tree-empty", "A tree has no nodes.", _tree())
    case("node-missing", "A sequence of two has one child.", _tree(sequence(2), plain(1)))
    case("node-left-over", "A node follows the tree.", _tree(sequence(1), plain(1), plain(2)))
    case("count-vast", "A sequence claims 2^64 - 1 children.", _tree(sequence(2**64 - 1)))
    case("type-past-schema", "A node's type is past the schema.", _edited("nodes/state/0/2", 3))
    case("type-negative", "A node's type is negative.", _edited("nodes/state/0/1", -1))
    case("type-boolean", "A node's type is false, which is no integer.", _edited("nodes/state/0/2", False))
    case("plain-array", "A node of type 0 holds an array.", _tree(plain([1])))
    case("row-past-table", "A tensor node names a row past the table.", _edited("nodes/state/1/1", 1))
    case("row-negative", "A tensor node names row -1.", _edited("nodes/state/1/1", -1))
    case("row-float", "A tensor node names row 0.0, which is no integer.", _edited("nodes/state/1/1", 0.0))
    case("count-negative", "A sequence has -1 children.", _tree(sequence(2), sequence(-1)))
    case("count-boolean", "A sequence has true children.", _tree(sequence(True), plain(1)))
    case("keys-not-array", "A map's payload is a string.", _tree(mapping("a"), plain(1)))
    case("key-map", "A key is a MessagePack map.", _keyed({"a": 1}))
    case("key-short", "A key is an array of two.", _keyed(["x.any", ""]))
    case("key-kind-not-string", "A key's kind is an integer.", _keyed([1, "", None]))
    case("key-twice", "A map has one string as a key twice.", _keyed("a", "b", "a"))
    case("key-twice-encodings", "A map has the key 1 in two encodings.", _keyed(1, Raw(b"\xd4\x01\x01")))
    case("key-twice-zeros", "A map has the keys 0.0 and -0.0.", _keyed(0.0, -0.0))
    case("metadata-not-map", "The root of the metadata is a list.", replace(_BASE, metadata=[sequence(0)]))
    case("metadata-tensor", "The metadata has a tensor.", replace(_BASE, metadata=[mapping(["w"]), tensor(0)]))
    case(
        "metadata-node-missing",
        "The metadata's map has a key, but no child.",
        replace(_BASE, metadata=values({"a": 1})[:1]),
    )
    case("metadata-types-not-array", "The types of the empty metadata are bytes.", _edited("nodes/metadata/0", bytes))


def _index() -> None:
    case = _in_section(6)
    empty = _tree(plain(None))
    case("index-not-map", "The index is an array.", _edited("index", []))
    for name in ("features", "forms", "files", "pieces"):
        case(f"{name}-not-array", f"The index's {name} are an empty map.", _edited(f"index/{name}", {}, empty))
    case("form-long", "A form has three entries.", _edited("index/forms/0", lambda form: [*form, 0]))
    case("shape-not-array", "A shape is bytes.", _edited("index/forms/0/1", bytes))
    case("shape-negative", "A shape has a length of -1.", _form("uint8", [0, -1]))
    case("shape-boolean", "A shape has a length of true.", _form("uint8", [True], b"\0"))
    case("column-not-bytes", "A column is an array.", _edited("index/blocks/codec", [0]))
    case("column-ragged", "A column ends inside a value.", _edited("index/tensors/form", bytes(5)))
    case(
        "tensor-columns-uneven",
        "One column of the tensor table has another row.",
        _edited("index/tensors/start", bytes(16)),
    )
    case(
        "block-columns-uneven",
        "One column of the block table has another row.",
        _edited("index/blocks/shuffle", bytes(2)),
    )
    case("length-0", "A block has no raw bytes.", _blocks(block(_RAW), block(b"", b"\0")))
    case("length-past-padded", "A block's length is above padded.", _blocks(block(_RAW, length=65)))
    case("stored-0", "A block has no stored bytes.", _blocks(block(_RAW, b"", codec=1, padded=64)))
    case(
        "stored-past-padded",
        "A block's frame is larger than its content.",
        _blocks(block(_RAW[:60]), zstd_block(_RAW[60:])),
    )
    case("codec", "A block has codec 2.", _blocks(zstd_block(_RAW) | {"codec": 2}))
    case("raw-not-padded", "With codec 0, stored is below padded.", _blocks(block(_RAW, padded=66)))
    case("raw-shuffled", "With codec 0, shuffle is 2.", _blocks(block(bytes(64), shuffle=2)))
    case("block-in-header", "A block lies in the zeros of the header.", _blocks(block(bytes(64), offset=200)))
    case("block-past-end", "A block lies after the end of the file.", _blocks(block(_RAW, offset=5000)))
    case("block-offset-wraps", "A block's end passes 2^64.", _blocks(block(_RAW, offset=2**64 - 8)))
    case(
        "blocks-overlap",
        "Two blocks have the same stored bytes.",
        _blocks(block(_RAW[:32]), block(_RAW[:32], offset=512)),
    )
    case("block-in-table", "A block lies in the schema.", _blocks(block(_RAW), block(b"value", offset=579)))
    case("block-file", "A block is in a data file, and none is listed.", _blocks(block(_RAW, file=1, offset=512)))
    case("form-past-forms", "A tensor's form is past the forms.", _edited("index/tensors/form", b"\1\0\0\0"))
    case("run-past-stream", "A run ends after the stream.", replace(_BASE, starts=[2]))
    case("run-start-wraps", "A run's end passes 2^64.", replace(_BASE, starts=[2**64 - 2]))
    case("empty-run-past-stream", "An empty run starts after the stream.", replace(_form("uint8"), starts=[1]))
    two = Draft([sequence(2), tensor(0), tensor(1)], [Tensor("uint8", [2], b"ab")] * 2, starts=[0, 1])
    case("runs-overlap", "A byte is in two runs.", two)
    case("block-ends-in-element", "A block ends inside an element.", _blocks(block(_RAW[:3]), block(_RAW[3:])))


def _dtypes() -> None:
    case = _in_section(7)
    names = {"unknown": "float24", "object": "|O", "alias": "<f4", "big-endian-byte": ">i1", "unit": "<M8[d]"}
    names |= {"no-length": "|S", "leading-zero": "|S03", "multiple-0": "<m8[0s]", "multiple-vast": "<m8[2147483648s]"}
    for name, text in names.items():
        case(f"dtype-{name}", f"The string {text} is no dtype.", _form(text))
    case("dtype-integer", "A dtype is an integer.", _form(4))
    case("dtype-array", "A form's own dtype is an array.", _form({"base": "uint8", "shape": [2]}))
    case("dtype-array-of-one", "A form's own dtype is an array without axes.", _form({"base": "uint8", "shape": []}))
    field = ["a", "int16", 0]
    for name, reason, dtype in (
        ("without-size", "A structure has no size.", {"fields": [], "aligned": False}),
        ("size-negative", "A structure's size is -1.", structure(-1)),
        ("aligned-integer", "A structure's aligned is 0.", structure(2, field, aligned=0)),
        ("fields-not-array", "A structure's fields are a map.", structure(2) | {"fields": {}}),
        ("field-long", "A field has five entries.", structure(2, [*field, "title", 0])),
        ("field-twice", "Two fields have one name.", structure(4, field, ["a", "int16", 2])),
        ("field-past-size", "A field ends after its structure.", structure(2, ["a", "int16", 1])),
        ("offset-negative", "A field's offset is -1.", structure(2, ["a", "int8", -1])),
        ("title-integer", "A field's title is an integer.", structure(2, [*field, 1])),
        ("title-is-name", "A field's title is its name.", structure(2, [*field, "a"])),
        (
            "shape-not-array",
            "The shape of a field's array is bytes.",
            structure(2, ["a", {"base": "int8", "shape": b"\2"}, 0]),
        ),
    ):
        case(f"structure-{name}", reason, _form(dtype))


def _zstd() -> None:
    case = _in_section(8)
    good, zeros = zstd_block(_RAW), bytes(64)

    def framed(frame: bytes, raw: bytes = _RAW) -> Draft:
        return _blocks(block(raw, frame, codec=1, padded=64))

    checked = zstd_block(_RAW, write_checksum=True)["data"]
    case("feature-unknown", "The file lists an unknown feature.", _edited("index/features", ["x.encryption"]))
    case("feature-not-string", "A feature is an integer.", _edited("index/features", [1]))
    case("zstd-not-listed", "The feature zstd is used, but not listed.", _edited("index/features", [], _blocks(good)))
    case("zstd-no-frame", "The stored bytes are no frame.", framed(_flipped(0)(good["data"])))
    case(
        "zstd-skippable-frame",
        "The stored bytes begin with a skippable frame.",
        framed(b"\x50\x2a\x4d\x18\0\0\0\0" + good["data"]),
    )
    case(
        "zstd-no-size",
        "The frame does not declare its content size.",
        _blocks(zstd_block(_RAW, write_content_size=False)),
    )
    case("zstd-other-size", "The frame's content size is above padded.", framed(zstd_block(_RAW, padding=2)["data"]))
    case("zstd-content-short", "The frame has less content than it declares.", framed(frame_of_zeros(64, [62]), zeros))
    case(
        "zstd-content-long", "The frame has more content than it declares.", framed(frame_of_zeros(64, [64, 2]), zeros)
    )
    case(
        "zstd-unfinished",
        "The frame has all its content, but no last block.",
        framed(frame_of_zeros(64, [64, 0])[:-4], zeros),
    )
    case("zstd-bytes-after", "The stored bytes go on after the frame.", framed(good["data"] + b"\0"))
    case("zstd-frame-checksum", "The frame's own checksum is wrong.", framed(_flipped(-1)(checked)))
    case("shuffle-width", "A block's shuffle is 32.", _blocks(zstd_block(_RAW, 32)))
    case("shuffle-1", "A block's shuffle is 1.", _blocks(zstd_block(_RAW, 1)))
    case("shuffle-uneven", "A block's shuffle does not divide padded.", _blocks(zstd_block(zeros, 4, 2)))


def _data_files() -> None:
    case = _in_section(8)

    def named(name: Any) -> Draft:
        return replace(_ROOT, files=[data_file(name, _DATA)], beside={})

    def beside(data: bytes) -> Draft:
        return replace(_ROOT, beside={_NAME: data})

    case(
        "data-files-not-listed", "The feature data-files is used, but not listed.", _edited("index/features", [], _ROOT)
    )
    names = {
        "empty": "",
        "dot": ".",
        "dots": "..",
        "backslash": "a\\b",
        "colon": "a:b",
        "nul": "a\0b",
        "surrogate": "\ud800",
    }
    for label, name in names.items():
        case(f"file-name-{label}", f"A data file's name is {name!a}.", named(name))
    case(
        "file-name-slash",
        "A data file's name has a slash, and leads to the right file.",
        _edited("index/files/0/0", f"./{_NAME}", _ROOT),
    )
    for label, name in (("space", "a b"), ("hidden", ".blocks")):
        there = replace(named(name), beside={name: _DATA})
        case(f"file-name-{label}", f"A data file's name is {name!a}, and it is there.", there)
    case("file-name-bytes", "A data file's name is bytes.", _edited("index/files/0/0", _NAME.encode(), _ROOT))
    case("file-twice", "A data file is listed twice.", _edited("index/files", lambda files: files * 2, _ROOT))
    case("file-entry-short", "A data file's entry has no digest.", _edited("index/files/0/2", ABSENT, _ROOT))
    case(
        "file-length",
        "A data file has another length than is listed.",
        _edited("index/files/0/1", len(_DATA) + 1, _ROOT),
    )
    case("file-digest", "A data file has another digest than is listed.", _edited("index/files/0/2", bytes(16), _ROOT))
    case("file-missing", "A data file is not there.", named("absent.nestdata"))
    case("file-name-long", "A data file's name has 256 letters.", named("x" * 256))
    case("file-header", "A data file's header does not have its digest.", beside(_flipped(120)(_DATA)))
    case("file-block", "A block in a data file is damaged.", beside(_flipped(516)(_DATA)))
    case(
        "file-block-past-end",
        "A block lies after the end of its data file.",
        replace(_ROOT, blocks=[block(_RAW, file=1, offset=len(_DATA))]),
    )
    case(
        "file-table",
        "A data file's schema does not have its checksum.",
        beside(_DATA.replace(b"dict", b"x.ab")),
        check="verify",
    )
    case("file-rest", "A data file's rest does not have its checksum.", beside(_flipped(-1)(_DATA)), check="verify")
    unused = replace(_ROOT, blocks=None)
    case(
        "unused-file-missing",
        "A data file that no block is in is not there.",
        replace(named("absent.nestdata"), blocks=None),
        check="verify",
    )
    case(
        "unused-file-digest",
        "A data file that no block is in has another digest.",
        _edited("index/files/0/2", bytes(16), unused),
        check="verify",
    )


def _pieces() -> None:
    case = _in_section(8)

    def cut(pieces: list[Any], *shapes: Sequence[int]) -> Draft:
        tensors = [Tensor("uint8", shape, bytes(shape[0] * (shape[1] if shape[1:] else 1))) for shape in shapes]
        return Draft([tensor(0)], tensors, pieces=pieces)

    good = cut([[0, [2]]], [3], [2], [1])
    case("pieces-not-listed", "The feature pieces is used, but not listed.", _edited("index/features", [], good))
    case("pieces-entry-long", "An entry of pieces has three entries.", _edited("index/pieces/0", [0, [2], 0], good))
    case("pieces-descend", "The entries of pieces descend.", cut([[2, [1]], [0, [1]]], [1], [1], [1], [1]))
    case("pieces-twice", "A row is in pieces twice.", cut([[0, [1]], [0, [1]]], [1], [1]))
    case("pieces-nested", "A piece is itself in pieces.", cut([[0, [1]], [1, [1]]], [1], [1], [1]))
    case("pieces-row-past-table", "A row in pieces is past the table.", cut([[1, [1]]], [1]))
    case("pieces-past-table", "A piece is past the table.", cut([[0, [2]]], [2], [2]))
    case("pieces-counts-short", "A tensor with two axes has one count.", cut([[0, [1]]], [2, 2], [2, 2]))
    case("pieces-count-0", "An axis is cut into no intervals.", cut([[0, [0]]], [0]))
    case("pieces-dtype", "A piece has another dtype.", _edited("index/forms/2/0", "int8", good))
    case("pieces-axes", "A piece has another number of axes.", cut([[0, [2]]], [3], [2], [1, 1]))
    case("pieces-empty", "A piece has an axis of length 0.", cut([[0, [2]]], [3], [3], [0]))
    case("pieces-ragged", "The pieces in one interval have two lengths.", cut([[0, [2, 1]]], [2, 2], [1, 2], [1, 1]))
    case("pieces-short", "The pieces add up to less than the tensor.", cut([[0, [2]]], [4], [2], [1]))
    case("pieces-long", "The pieces add up to more than the tensor.", cut([[0, [2]]], [2], [2], [1]))


def _limits() -> None:
    case = _in_section(13)

    def zeros(padded: int, runs: Sequence[int]) -> Draft:
        return _blocks(block(bytes(64), frame_of_zeros(padded, runs), codec=1, padded=padded))

    case(
        "form-vast",
        "An empty tensor's other lengths and its dtype's size multiply to 2^62.",
        _form("int16", [0, 2**61]),
    )
    for name, reason, draft in (
        ("key-nesting", "A key has 17 nested tuples.", _keyed(nested_key(17))),
        ("key-bytes", "A key has 65,537 bytes.", _keyed(tuple_key("k" * 65509))),
        ("dtype-nesting", "A dtype has 17 nested structures.", _form(nested_dtype(17))),
        ("recursive-depth", "1,001 slices are nested.", _tree(*[_SLICE] * 1001, *[plain(None)] * 2003)),
        ("axes", "A tensor has 65 axes.", _form("uint8", [1] * 65, b"\0")),
        ("element-bytes", "An element has 2^30 + 1 bytes.", _form(f"|V{2**30 + 1}")),
        ("block-bytes", "A block decodes to 2^30 + 1 bytes.", zeros(2**30 + 1, [*[2**17] * 2**13, 1])),
        ("expansion", "A block claims to expand over 32,768 times, which no frame can.", zeros(14 * 32768 + 1, [64])),
    ):
        case(f"limit-{name}", reason, draft, check="limit")


for _add in (_header, _tables, _schema, _nodes, _index, _dtypes, _zstd, _data_files, _pieces, _limits):
    _add()
