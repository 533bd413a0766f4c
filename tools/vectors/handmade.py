"""Valid vectors that are written without the library. Each twin comes from what its recipe put in."""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import replace

from tools.vectors import twins
from tools.vectors.drafts import (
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
    zstd_block,
)
from tools.vectors.manifest import Made, Recipe
from tools.vectors.messagepack import Binary32
from tools.vectors.twins import Node, Tensor

RECIPES: dict[str, Recipe] = {}


def _recipe(describe: Callable[[], Draft]) -> None:
    def make() -> Made:
        draft = describe()
        twin = twins.encode(draft.state, draft.metadata, dict(enumerate(draft.tensors)))
        facts = {"about": describe.__doc__, "features": draft.features()}
        return Made({"root.nest": draft.encode(), "root.json": twin, **draft.beside}, {"root.nest": facts})

    RECIPES["valid/" + describe.__name__.replace("_", "-")] = make


def _int16(shape: Sequence[int], *numbers: int) -> Tensor:
    return Tensor("int16", shape, struct.pack(f"<{len(numbers)}h", *numbers))


def _named(tensors: dict[str, Tensor]) -> Draft:
    return Draft([mapping(list(tensors)), *map(tensor, range(len(tensors)))], list(tensors.values()))


_A, _B = _int16([2, 3], 1, 2, 3, 4, 5, 6), _int16([2], -1, -2)
_PAIR = _named({"a": _A, "b": _B})
_MIXED = Draft(
    [mapping(["a", 7, "numbers"]), tensor(0), plain(b"\x00\xff"), sequence(4), *map(plain, (0, -1, 255, 2**70))],
    [_A],
    values({"note": "é"}),
)


@_recipe
def example() -> Draft:
    """The file that example.md explains."""
    return Draft(
        [Node("record", "record", "Layer", None, ["w", "step"]), tensor(0), plain(7)], [_int16([2, 2], 1, 2, 3, -1)]
    )


@_recipe
def root_value() -> Draft:
    """The root is a plain value, and the tensor table and the block table have no rows."""
    return Draft([plain(None)])


@_recipe
def root_tensor() -> Draft:
    """The root is a tensor."""
    return Draft([tensor(0)], [_A])


@_recipe
def neutral_kinds() -> Draft:
    """Each core, each kind that belongs to no language, and empty containers."""
    return Draft(
        [
            mapping(["omitted", "tensor", "list", "tuple", "ranks", "record", "static", "empty"]),
            Node("value", "omitted"),
            tensor(0),
            *(sequence(2), plain(1), plain("two")),
            *(sequence(1, "tuple"), plain(3.0)),
            *(sequence(2, "ranks"), plain(10), Node("value", "omitted")),
            *(Node("record", "record", "Point", None, ["x", "a/b", ""], ["note"]), *map(plain, (1, 2, 3, "n"))),
            *(Node("box", "static", "", None, ["value"]), plain("relu")),
            *(sequence(4), sequence(0), sequence(0, "tuple"), mapping([]), Node("record", "record", "Unit")),
        ],
        [_B],
    )


@_recipe
def plain_values() -> Draft:
    """Integers at each boundary of an encoding, special floats, bytes, and strings with NUL and surrogates."""
    integers = [
        0,
        *(
            sign * 2**bits + by
            for bits in (5, 7, 8, 15, 16, 31, 32, 53, 63, 64, 200)
            for sign in (1, -1)
            for by in (-1, 0)
        ),
    ]
    floats = [0.0, -0.0, 1.0, 0.1, 5e-324, math.inf, -math.inf]
    floats += struct.unpack(">2d", bytes.fromhex("7ff8000000000000fff8000000000123"))
    others = [None, False, True, "", "a\0b", "é€😀", "\ud800", "\ud83d\ude00", "x" * 256, b"", b"\x00\xff"]
    nodes = [mapping(["integers", "floats", "others"])]
    for group in (integers, floats, others):
        nodes += [sequence(len(group)), *map(plain, group)]
    return Draft(nodes)


@_recipe
def keys() -> Draft:
    """Keys of each plain type, in no sorted order. Some have one text, two are NaN, and two are tuples."""
    odd = ["z", "", "a/b", ".", "#0", "1", 1, b"1", -(2**70), 2.5, None, False, "\udc80", math.nan, math.nan]
    odd += [tuple_key(), tuple_key(1, tuple_key("x", None))]
    return Draft([mapping(odd), *map(plain, range(len(odd)))])


@_recipe
def deep() -> Draft:
    """A tensor inside 2,000 lists, which is past the default limit on recursion in several languages."""
    return Draft([*[sequence(1)] * 2000, tensor(0)], [_B])


@_recipe
def many_types() -> Draft:
    """Positions in the schema that need two bytes, after 300 types that no node has."""
    return replace(_PAIR, spare_types=[["value", "x.spare", str(number), [], []] for number in range(300)])


@_recipe
def dtypes() -> Draft:
    """Two elements of each dtype that is a string, under its name."""
    narrow = "bool int1 int2 int4 uint1 uint2 uint4 float4_e2m1fn float6_e2m3fn float6_e3m2fn"
    by_size = {
        1: "int8 uint8 float4_e2m1fn_x2 float8_e3m4 float8_e4m3 float8_e4m3b11fnuz float8_e4m3fn float8_e4m3fnuz"
        " float8_e5m2 float8_e5m2fnuz float8_e5m3fnu float8_e8m0fnu",
        2: "int16 uint16 float16 bfloat16 >i2 >u2 >f2",
        3: "|S3 |V3",
        4: "int32 uint32 float32 complex32 bcomplex32 >i4 >u4 >f4",
        8: "int64 uint64 float64 complex64 >i8 >u8 >f8 >c8 <M8 <m8 >M8[s] >m8[s] <m8[25us] <m8[2147483647as] "
        + " ".join(f"<M8[{unit}]" for unit in "Y M W D h m s ms us ns ps fs as".split()),
        16: "float80 float128 complex128 >c16",
        32: "complex160 complex256",
    }
    data = dict.fromkeys(narrow.split(), b"\0\1")
    data |= {name: bytes(range(1, 2 * size + 1)) for size, names in by_size.items() for name in names.split()}
    data |= {
        "<U2": "é😀a\0".encode("utf-32-le"),
        ">U2": "é😀a\0".encode("utf-32-be"),
        "|S0": b"",
        "|V0": b"",
        "<U0": b"",
    }
    return _named({name: Tensor(name, [2], raw) for name, raw in data.items()})


@_recipe
def structures() -> Draft:
    """Structures: packed, aligned, nested, empty, with titles and arrays, and with fields that overlap."""
    layouts = {
        "packed": structure(5, ["a", "uint8", 0], ["b", ">f4", 1]),
        "aligned": structure(8, ["a", "uint8", 0], ["b", "int32", 4], aligned=True),
        "aligned elsewhere": structure(12, ["a", "uint8", 0], ["b", "float64", 4], aligned=True),
        "titled": structure(2, ["a", "bfloat16", 0, "A title"]),
        "array": structure(12, ["a", {"base": "int16", "shape": [2, 3]}, 0]),
        "nested": structure(3, ["inner", structure(2, ["x", "|S2", 0]), 1]),
        "overlapping": structure(4, ["high", "uint16", 2], ["whole", "uint32", 0]),
        "empty": structure(0),
    }
    return _named({name: Tensor(dtype, [2], bytes(range(2 * dtype["size"]))) for name, dtype in layouts.items()})


@_recipe
def shapes() -> Draft:
    """A scalar, and empty tensors. One has an axis past 2^53, and one starts at the end of the stream."""
    tensors = {"scalar": _int16([], 5), "empty": _int16([0]), "hollow": _int16([2, 0, 3]), "vast": _int16([0, 2**60])}
    return replace(_named(tensors), starts=[0, 2, 1, 0])


@_recipe
def ties() -> Draft:
    """Two nodes name one row, and a third has equal bytes in a row of its own. One row has no node."""
    return Draft([sequence(4), *map(tensor, (3, 1, 3, 0))], [_A, _B, _int16([1], 9), _A])


@_recipe
def at_the_limits() -> Draft:
    """64 axes, a dtype and a key that nest 16 deep, and a key of 65,536 bytes."""
    odd = ["axes", "dtype", nested_key(16), tuple_key("k" * 65508)]
    tensors = [_int16([1] * 64, 5), Tensor(nested_dtype(16), [1], b"\7")]
    return Draft([mapping(odd), tensor(0), tensor(1), plain(1), plain(2)], tensors)


@_recipe
def parts_in_another_order() -> Draft:
    """Tables and blocks are interleaved, and the blocks lie in the reverse of their rows' order."""
    return replace(_PAIR, order=["index", 1, "nodes", 0, "schema"])


@_recipe
def unaligned() -> Draft:
    """Blocks at odd offsets, with a rest between all parts and at the end that is neither zeros nor HDF5."""
    return replace(_PAIR, gap=b"rest!!!", order=[0, "schema", "nodes", "index", 1])


@_recipe
def gaps_in_the_stream() -> Draft:
    """Runs out of row order, with bytes between them. Blocks are shared and uneven, and one is in no run."""
    stream = b"?" + _B.data + b"??" + _A.data + b"????"
    return replace(_PAIR, blocks=[block(stream[a:b]) for a, b in ((0, 3), (3, 9), (9, 20), (20, 23))], starts=[7, 1])


@_recipe
def padded_blocks() -> Draft:
    """Blocks with codec 0 whose raw bytes are followed by padding."""
    return replace(_PAIR, blocks=[block(raw, raw.ljust(8, b"\0")) for raw in (_A.data[:8], _A.data[8:], _B.data)])


@_recipe
def unknown_entries() -> Draft:
    """Maps in reverse order, with entries and columns that a reader must ignore."""

    def extended(table: dict[str, object]) -> dict[str, object]:
        return {"x.note": {"any": [1, 2.5, None]}, **dict(reversed(table.items()))}

    edits = {"index/blocks/x.parity": b"abcdef", "index/tensors/x.flags": b"\1\2"}
    extend = dict.fromkeys(("index/forms/1/0", "index/tensors", "index", "nodes"), extended)
    return replace(_named({"a": _A, "b": Tensor(structure(2, ["x", "int16", 0]), [2], _B.data)}), edits=edits | extend)


@_recipe
def unknown_kinds() -> Draft:
    """A kind of another language for each core and for a key, and a tensor of CuPy's."""
    return Draft(
        [
            mapping(["value", "tensor", "sequence", "map", "record", "box", "cupy", ["julia.symbol", "", "k"]]),
            Node("value", "julia.range", "UnitRange", {"stop": [3, b"\1", 2**70], "start": 1.5}),
            Node("tensor", "julia.array", "Vector", 0),
            *(Node("sequence", "julia.svec", "", 1), plain(1)),
            *(Node("map", "julia.dict", "IdDict", ["k"]), plain(2)),
            *(Node("record", "julia.struct", "Dense", None, ["σ"], ["extra"]), plain(3), plain(4)),
            *(Node("box", "julia.ref", "RefValue", None, ["x", "lock"]), plain(5), plain(False)),
            tensor(1, "cupy"),
            plain(6),
        ],
        [_B, _A],
    )


@_recipe
def widest_messagepack() -> Draft:
    """Each length has 32 bits, and each integer that fits is an int64."""
    return replace(_MIXED, style="widest")


@_recipe
def binary32() -> Draft:
    """Floats in four bytes, as values and as a key."""
    floats = [Binary32(number) for number in (1.5, -0.0, math.inf, 2.0**-149, 13421773 / 2**27)]
    return Draft([mapping([Binary32(0.25)]), sequence(len(floats)), *map(plain, floats)])


@_recipe
def zstd_widths() -> Draft:
    """One vector of bytes in blocks with each shuffle width. They are padded, and two frames have checksums."""
    part = bytes(range(16)) * 15 + b"end"
    blocks = [zstd_block(part, width, 13, write_checksum=width > 4) for width in (0, 2, 4, 8, 16)]
    return Draft([tensor(0)], [Tensor("uint8", [5 * len(part)], 5 * part)], blocks=blocks)


@_recipe
def zstd_run_lengths() -> Draft:
    """A megabyte of zeros in a frame of 42 bytes."""
    zeros = bytes(2**20)
    frame = frame_of_zeros(len(zeros), [2**17] * 8)
    return Draft(
        [tensor(0)], [Tensor("uint8", [len(zeros)], zeros)], blocks=[block(zeros, frame, codec=1, padded=len(zeros))]
    )


@_recipe
def grids() -> Draft:
    """Tensors in pieces within one file: an uneven grid, a grid of one piece, and a scalar. A node names a piece."""
    grid = [
        _int16([3, 3], *range(9)),
        _int16([1, 2], 0, 1),
        _int16([1, 1], 2),
        _int16([2, 2], 3, 4, 6, 7),
        _int16([2, 1], 5, 8),
    ]
    cube = [_int16([2, 2, 2], *range(8)), _int16([2, 1, 2], 0, 1, 4, 5), _int16([2, 1, 2], 2, 3, 6, 7)]
    return Draft(
        [mapping(["grid", "cube", "single", "scalar", "piece"]), *map(tensor, (0, 5, 8, 10, 3))],
        [*grid, *cube, _B, _B, _int16([], 5), _int16([], 5)],
        pieces=[[0, [2, 2]], [5, [1, 2, 1]], [8, [1]], [10, []]],
    )


@_recipe
def data_files() -> Draft:
    """One tensor has a block in each of two data files and in the root. A data file has a block that no root uses."""
    first, second, third = (block(_A.data[at : at + 4]) for at in (0, 4, 8))
    one = Draft([plain(None)], blocks=[block(b"unused"), first]).encode()
    two = Draft([plain(None)], blocks=[third], gap=b"rest").encode()
    return replace(
        _PAIR,
        blocks=[first | {"file": 2, "offset": 518}, second, third | {"file": 1, "offset": 516}, block(_B.data)],
        files=[data_file("two.bin", two), data_file("one.nestdata", one)],
        beside={"one.nestdata": one, "two.bin": two},
    )
