"""Verify a nestsave file and print its JSON twin, by spec/format.md alone.

    python reference_reader.py FILE

Exits with 65 and a reason if the file must be refused. It is written to be read, so it holds whole files in memory.
"""

import json
import math
import re
import struct
import sys
from bisect import bisect_right
from itertools import accumulate, pairwise, product
from pathlib import Path
from typing import Any

import msgpack
import zstandard
from xxhash import xxh3_128_digest as checksum

REFUSED = 65
GIB = 1 << 30
FEATURES = ("zstd", "data-files", "pieces")
CORES = ("value", "tensor", "sequence", "map", "record", "box")
PLAIN = (type(None), bool, int, float, str, bytes)
TENSOR_COLUMNS = {"form": "I", "start": "Q"}
BLOCK_COLUMNS = {"file": "I", "offset": "Q", "stored": "I", "padded": "I", "length": "I", "codec": "B", "shuffle": "B"}
BLOCK_COLUMNS |= {"checksum": "16s", "stored_checksum": "16s"}
DTYPES_BY_SIZE = {
    1: """bool int8 uint8 int1 int2 int4 uint1 uint2 uint4 float4_e2m1fn float4_e2m1fn_x2 float6_e2m3fn float6_e3m2fn
        float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
        float8_e5m3fnu float8_e8m0fnu""",
    2: "int16 uint16 float16 bfloat16 >i2 >u2 >f2",
    4: "int32 uint32 float32 complex32 bcomplex32 >i4 >u4 >f4",
    8: "int64 uint64 float64 complex64 >i8 >u8 >f8 >c8",
    16: "float80 float128 complex128 >c16",
    32: "complex160 complex256",
}
SIZES = {name: size for size, names in DTYPES_BY_SIZE.items() for name in names.split()}

Row = dict[str, Any]
Span = tuple[int, int]


class Refused(Exception):
    """The file breaks a rule of the specification."""


def need(condition: object, rule: str) -> None:
    if not condition:
        raise Refused(rule)


def is_count(value: Any) -> bool:
    return type(value) is int and value >= 0


def is_array(value: Any, *types: type) -> bool:
    """Whether this is an array with exactly these entries, where `object` stands for any."""
    return (
        type(value) is list and len(value) == len(types) and all(t in (object, type(v)) for v, t in zip(value, types))
    )


def is_array_of(value: Any, kind: type) -> bool:
    return type(value) is list and all(type(entry) is kind for entry in value)


def entry(table: Any, name: str, kind: type) -> Any:
    need(type(table) is dict and type(table.get(name)) is kind, f"a map needs the entry {name!r}, a {kind.__name__}")
    return table[name]


def disjoint(spans: list[Span]) -> bool:
    return all(a[1] <= b[0] for a, b in pairwise(sorted(span for span in spans if span[0] < span[1])))


# Sections 2 and 3: the header and the tables.


def read_header(data: bytes) -> list[Span]:
    """Check the header and the tables' checksums, and return the places of the tables."""
    need(len(data) >= 512 and data[:8] == b"\x89NEST\r\n\x1a", "not a nestsave file")
    need(checksum(data[:496]) == data[496:512], "the digest is wrong")
    version, length = struct.unpack_from("<QQ", data, 8)
    need(version == 1, f"unknown version {version}")
    need(length == len(data), "the file does not have its stated length")
    need(not any(data[136:496]), "the header's unused bytes must be zero")
    spans = []
    for offset, size, expected in struct.iter_unpack("<QQ16s", data[24:120]):
        need(size <= GIB, "limit: bytes in a table")
        need(offset >= 512 and offset + size <= length, "a table must lie in the file, after the header")
        need(checksum(data[offset : offset + size]) == expected, "a table's checksum is wrong")
        spans.append((offset, offset + size))
    need(disjoint(spans), "tables must not overlap")
    return spans


def check_rest(data: bytes, tables: list[Span], blocks: list[Row]) -> None:
    spans = [(0, 512), *tables, *((b["offset"], b["offset"] + b["stored"]) for b in blocks if b["file"] == 0)]
    gaps = pairwise([*sorted(spans), (len(data), len(data))])
    need(checksum(b"".join(data[a[1] : b[0]] for a, b in gaps)) == data[120:136], "the rest's checksum is wrong")


def big_integer(code: int, data: bytes) -> int:
    need(code == 1, "the only extension type is 1")
    value = int.from_bytes(data, "big", signed=True)
    need(not -(1 << 63) <= value < 1 << 64, "extension type 1 must hold an integer that MessagePack's own cannot")
    return value


def entries(pairs: list[Any]) -> dict[str, Any]:
    need(all(type(name) is str for name, _ in pairs), "the keys of a MessagePack map must be strings")
    need(len(dict(pairs)) == len(pairs), "a MessagePack map must not repeat a key")
    return dict(pairs)


def unpack(data: bytes, span: Span) -> Any:
    try:
        hooks = {"ext_hook": big_integer, "object_pairs_hook": entries}
        table = msgpack.unpackb(data[span[0] : span[1]], **hooks, unicode_errors="surrogatepass")
    except ValueError as error:
        raise Refused(f"a table must be one MessagePack value ({type(error).__name__})") from error
    pending = [(table, 1)]
    while pending:
        value, depth = pending.pop()
        if type(value) not in PLAIN:
            # msgpack decodes extension type -1, a timestamp, without asking the hook.
            need(type(value) in (list, dict), "the only extension type is 1")
            need(depth <= 128, "limit: nesting of MessagePack values")
            need(len(value) <= 50_000_000, "limit: entries in an array")
            pending += [(inner, depth + 1) for inner in (value if type(value) is list else value.values())]
    return table


# Sections 4 and 5: the schema and the nodes.


def check_schema(schema: Any) -> None:
    need(type(schema) is list and schema[:1] == [["value", "plain", "", [], []]], "type 0 must be the plain value")
    for row in schema:
        need(is_array(row, str, str, str, list, list), "a type must be three strings and two arrays")
        core, _, _, fields, attributes = row
        need(core in CORES, f"unknown core {core!r}")
        for names in (fields, attributes):
            need(is_array_of(names, str) and len(set(names)) == len(names), "names must be distinct strings")
        need(core in ("record", "box") or not (fields or attributes), "only a record or a box may have names")
        need(core != "box" or fields, "a box must have a field")


def nesting(value: Any) -> int:
    value = list(value.values()) if type(value) is dict else value
    return 1 + max(map(nesting, value), default=0) if type(value) is list else 0


def check_keys(keys: Any) -> None:
    need(type(keys) is list, "a map's payload must be an array")
    plain = [(type(key), key) for key in keys if type(key) in PLAIN and key == key]
    need(len(set(plain)) == len(plain), "a map must not repeat a key")
    for key in keys:
        if type(key) not in PLAIN:
            need(is_array(key, str, str, object), "a key must be a plain value or [kind, name, payload]")
            need(nesting(key) <= 32, "limit: nesting in a key")
            need(len(msgpack.packb(key, default=pack_big, unicode_errors="surrogatepass")) <= 65536, "limit: key size")


def pack_big(value: int) -> Any:
    return msgpack.ExtType(1, value.to_bytes(max(value, ~value).bit_length() // 8 + 1, "big", signed=True))


def read_tree(tree: Any, schema: list[Any], rows: int) -> list[list[Any]]:
    """Return [core, kind, name, payload] for each node. A record's or a box's payload becomes [fields, attributes]."""
    need(is_array(tree, list, list) and len(tree[0]) == len(tree[1]), "a tree must be two arrays of one length")
    nodes = []
    awaited = [1]  # For each open container, how many of its children are still to come.
    recursive = [0]  # For each, how many around and including it are of the kinds that have a limit of their own.
    for position, payload in zip(*tree):
        need(awaited, "nodes are left over after the tree")
        need(is_count(position) and position < len(schema), "a node's type must be in the schema")
        core, kind, name, fields, attributes = schema[position]
        children = 0
        if core == "value":
            need(position > 0 or type(payload) in PLAIN, "the payload of type 0 must be a plain value")
        elif core == "tensor":
            need(is_count(payload) and payload < rows, "a tensor must be a row of the table, and not in the metadata")
        elif core == "sequence":
            need(is_count(payload), "a sequence's payload must be a count")
            children = payload
        elif core == "map":
            check_keys(payload)
            children = len(payload)
        else:
            children, payload = len(fields) + len(attributes), [fields, attributes]
        nodes.append([core, kind, name, payload])
        need(core in ("value", "tensor") or len(awaited) <= 1_000_000, "limit: depth")
        awaited[-1] -= 1
        awaited.append(children)
        recursive.append(recursive[-1] + (kind in ("deque", "defaultdict", "objects", "slice")))
        need(recursive[-1] <= 1000, "limit: depth of the kinds that Python frees by recursion")
        while awaited and not awaited[-1]:
            awaited.pop()
            recursive.pop()
    need(not awaited, "nodes are missing from the tree")
    return nodes


# Sections 6 and 7: the index and dtypes.


def read_dtype(dtype: Any, depth: int = 0) -> tuple[Any, int]:
    """Return the dtype as a twin has it, and its size."""
    if type(dtype) is str:
        if match := re.fullmatch(r"(\|[SV]|[<>]U)(0|[1-9][0-9]{0,18})", dtype):
            return dtype, int(match[2]) * (4 if "U" in dtype else 1)
        if match := re.fullmatch(r"[<>][Mm]8(\[([1-9][0-9]{0,9})?([YMWDhms]|[munpfa]s)\])?", dtype):
            need(int(match[2] or 1) < 1 << 31, "a unit's multiple must be under 2^31")
            return dtype, 8
        need(dtype in SIZES, f"unknown dtype {dtype!r}")
        return dtype, SIZES[dtype]
    need(type(dtype) is dict, "a dtype must be a string or a map")
    need(depth < 16, "limit: nesting in a dtype")
    if "base" in dtype:
        need(depth > 0, "a form's own dtype must not be an array")
        base, size = read_dtype(dtype["base"], depth + 1)
        shape = entry(dtype, "shape", list)
        return {"base": base, "shape": to_json(shape)}, size * elements(shape, size)
    size, fields = entry(dtype, "size", int), []
    for field in entry(dtype, "fields", list):
        need(is_array(field, str, object, int) or is_array(field, str, object, int, str), "a field is malformed")
        inner, inner_size = read_dtype(field[1], depth + 1)
        need(0 <= field[2] <= size - inner_size, "a field must lie within its structure")
        fields.append([to_json(field[0]), inner, *to_json(field[2:])])
    need(size >= 0, "a structure's size must not be negative")
    names = [name for field in dtype["fields"] for name in (field[0], *field[3:])]
    need(len(set(names)) == len(names), "the names and titles of fields must differ")
    return {"aligned": entry(dtype, "aligned", bool), "fields": fields, "size": size}, size


def elements(shape: Any, size: int) -> int:
    need(all(map(is_count, shape)), "a shape must be an array of counts")
    need(len(shape) <= 64, "limit: axes")
    need(size <= GIB, "limit: bytes in an element")
    need(math.prod(filter(None, shape)) * (size or 1) < 1 << 62, "limit: bytes in a form")
    return int(math.prod(shape))


def read_form(form: Any) -> Row:
    need(is_array(form, object, list), "a form must be [dtype, shape]")
    dtype, size = read_dtype(form[0])
    return {"dtype": dtype, "shape": form[1], "size": size, "run": size * elements(form[1], size)}


def read_rows(table: Any, layout: dict[str, str]) -> list[Row]:
    columns = []
    for name, code in layout.items():
        column = entry(table, name, bytes)
        need(len(column) % struct.calcsize("<" + code) == 0, f"the column {name!r} must hold whole values")
        columns.append([value for (value,) in struct.iter_unpack("<" + code, column)])
    need(len(set(map(len, columns))) == 1, "the columns of a table must have the same number of rows")
    return [dict(zip(layout, row)) for row in zip(*columns)]


def read_blocks(index: Any, lengths: list[int], tables: list[Span]) -> list[Row]:
    """Check the block table against the lengths of this file and of its data files."""
    blocks = read_rows(entry(index, "blocks", dict), BLOCK_COLUMNS)
    spans = [list(tables), *([] for _ in lengths[1:])]
    for block in blocks:
        file, offset, stored, padded, length, codec, shuffle, _, _ = block.values()
        need(0 < length <= padded and 0 < stored <= padded, "a block's length and stored must be from 1 to padded")
        need(codec in (0, 1), f"unknown codec {codec}")
        need(codec or (stored == padded and not shuffle), "with codec 0, stored must equal padded and shuffle be 0")
        need(not shuffle or (shuffle in (2, 4, 8, 16) and padded % shuffle == 0), "a block's shuffle is no legal width")
        need(padded <= GIB, "limit: bytes in a block")
        need(padded <= stored * 32768, "limit: expansion")
        need(file < len(lengths), "a block's file must be listed")
        need(offset >= 512 and offset + stored <= lengths[file], "a block must lie in its file, after the header")
        spans[file].append((offset, offset + stored))
    need(all(map(disjoint, spans)), "a block must not overlap a block or a table")
    return blocks


def check_runs(tensors: list[Row], blocks: list[Row]) -> None:
    ends = [0, *accumulate(block["length"] for block in blocks)]
    runs = [(tensor["start"], tensor["start"] + tensor["run"]) for tensor in tensors]
    need(all(stop <= ends[-1] for _, stop in runs), "a run must end within the stream")
    need(disjoint(runs), "runs must not overlap")
    for tensor, (start, stop) in zip(tensors, runs):
        inside = ends[bisect_right(ends, start) : bisect_right(ends, stop)]
        need(all((end - start) % tensor["size"] == 0 for end in inside), "a block must not end inside an element")


# Section 8: features.


def decode(block: Row, data: bytes) -> bytes:
    content = data[block["offset"] : block["offset"] + block["stored"]]
    need(checksum(content) == block["stored_checksum"], "a block's stored_checksum is wrong")
    if block["codec"] == 1:
        try:
            declared = zstandard.get_frame_parameters(content).content_size
            need(declared == block["padded"], "a frame must declare padded as its content size")
            content = zstandard.ZstdDecompressor().decompress(content, allow_extra_data=False)
        except zstandard.ZstdError as error:
            raise Refused(f"a block must be one Zstandard frame ({error})") from error
    if width := block["shuffle"]:
        decoded, n = bytearray(len(content)), len(content) // width
        for j in range(width):
            decoded[j::width] = content[j * n : (j + 1) * n]
        content = bytes(decoded)
    need(checksum(content[: block["length"]]) == block["checksum"], "a block's checksum is wrong")
    return content[: block["length"]]


def read_data_files(files: list[Any], directory: Path) -> list[bytes]:
    need(all(is_array(file, str, int, bytes) for file in files), "a data file must be [name, length, digest]")
    need(len({file[0] for file in files}) == len(files), "a data file must not be listed twice")
    contents = []
    for name, length, digest in files:
        need(re.fullmatch(r"[A-Za-z0-9._-]{1,255}", name) and name[0] != ".", "a data file's name must be plain")
        try:
            path = directory / name
            need(path.is_file() and not path.is_symlink(), f"the data file {name!r} is missing, or no ordinary file")
            data = path.read_bytes()
        except OSError as error:
            raise Refused(f"the data file {name!r} cannot be read") from error
        tables = read_header(data)
        need((len(data), data[496:512]) == (length, digest), "a data file must have the listed length and digest")
        check_rest(data, tables, read_blocks(unpack(data, tables[2]), [length], tables))
        contents.append(data)
    return contents


def read_pieces(pieces: list[Any], tensors: list[Row]) -> None:
    """Give each tensor that is in pieces an empty run, and its pieces, each with the corner at which it starts."""
    free = 0
    for grid in pieces:
        need(is_array(grid, int, list) and is_array_of(grid[1], int), "an entry of pieces must be [row, counts]")
        row, counts = grid
        need(free <= row < len(tensors), "rows in pieces must ascend, be in the table and not be pieces")
        whole = tensors[row]
        need(len(counts) == len(whole["shape"]) and min(counts, default=1) >= 1, "each axis needs a count from 1")
        free = row + 1 + math.prod(counts)
        need(free <= len(tensors), "all pieces must be in the table")
        placed = list(zip(tensors[row + 1 : free], product(*map(range, counts))))
        lengths: list[dict[int, int]] = [{} for _ in counts]
        for piece, place in placed:
            need(piece["dtype"] == whole["dtype"], "a piece must have its tensor's dtype")
            need(len(piece["shape"]) == len(counts) and all(piece["shape"]), "a piece needs every axis, none of 0")
            for known, interval, length in zip(lengths, place, piece["shape"]):
                need(known.setdefault(interval, length) == length, "the pieces in an interval must have one length")
        edges = [[0, *accumulate(known.values())] for known in lengths]
        need([axis[-1] for axis in edges] == whole["shape"], "the pieces must add up to their tensor")
        whole.update(run=0, pieces=[(piece, [axis[i] for axis, i in zip(edges, place)]) for piece, place in placed])


def tensor_bytes(tensor: Row, stream: bytes) -> bytes:
    if "pieces" not in tensor or not tensor["size"]:
        return stream[tensor["start"] : tensor["start"] + tensor["run"]]
    shape, size = tensor["shape"], tensor["size"]
    strides = [size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    whole = bytearray(size * math.prod(shape))
    for piece, corner in tensor["pieces"]:
        line = size * math.prod(piece["shape"][-1:])
        for number, place in enumerate(product(*map(range, piece["shape"][:-1]))):
            target = sum((c + i) * stride for c, i, stride in zip(corner, (*place, 0), strides))
            source = piece["start"] + number * line
            whole[target : target + line] = stream[source : source + line]
    return bytes(whole)


# The whole file, and its twin as spec/vectors/README.md defines it.


def to_json(value: Any) -> Any:
    if type(value) is int and abs(value) >= 1 << 53:
        return {"int": format(value, "x")}
    if type(value) is float:
        return {"float": struct.pack(">d", value).hex()}
    if type(value) is bytes:
        return {"bytes": value.hex()}
    if type(value) is str and re.search("[\ud800-\udfff]", value):
        return {"string": value.encode("utf-8", "surrogatepass").hex()}
    if type(value) is dict:
        return {"map": [[to_json(key), to_json(value[key])] for key in sorted(value)]}
    return list(map(to_json, value)) if type(value) is list else value


def read(path: Path) -> dict[str, Any]:
    """Verify the file, and return its twin or raise `Refused`."""
    data = path.read_bytes()
    tables = read_header(data)
    index = unpack(data, tables[2])
    features = entry(index, "features", list)
    for feature in features:
        need(feature in FEATURES, f"unknown feature {feature!r}")

    files, pieces = entry(index, "files", list), entry(index, "pieces", list)
    contents = [data, *read_data_files(files, path.resolve().parent)]
    blocks = read_blocks(index, list(map(len, contents)), tables)
    for feature, used in zip(FEATURES, (any(block["codec"] for block in blocks), files, pieces)):
        need(feature in features or not used, f"the feature {feature!r} must be listed")
    forms = list(map(read_form, entry(index, "forms", list)))
    tensors = read_rows(entry(index, "tensors", dict), TENSOR_COLUMNS)
    for tensor in tensors:
        need(tensor["form"] < len(forms), "a tensor's form must be listed")
        tensor.update(forms[tensor["form"]])
    read_pieces(pieces, tensors)
    check_runs(tensors, blocks)

    schema, trees = unpack(data, tables[0]), unpack(data, tables[1])
    check_schema(schema)
    state = read_tree(entry(trees, "state", list), schema, len(tensors))
    metadata = read_tree(entry(trees, "metadata", list), schema, 0)
    need(metadata[0][0] == "map", "the root of the metadata must be a map")

    check_rest(data, tables, blocks)
    stream = b"".join(decode(block, contents[block["file"]]) for block in blocks)

    numbers: dict[int, int] = {}
    for node in state:
        if node[0] == "tensor":
            node[3] = numbers.setdefault(node[3], len(numbers))
    described = []
    for tensor in (tensors[row] for row in numbers):
        raw = tensor_bytes(tensor, stream)
        content = {"bytes": raw.hex()} if len(raw) <= 256 else {"checksum": checksum(raw).hex()}
        described.append({"dtype": tensor["dtype"], "shape": to_json(tensor["shape"]), **content})
    return {"state": to_json(state), "metadata": to_json(metadata), "tensors": described}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        print(json.dumps(read(Path(sys.argv[1]))))
    except Refused as refusal:
        print(f"refused: {refusal}", file=sys.stderr)
        sys.exit(REFUSED)
