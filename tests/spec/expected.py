"""What each valid vector must load as, written apart from its recipe. A change here breaks a promise."""

import collections
import dataclasses
import datetime as dt
import enum
import functools
import hashlib
import random
import struct
import types
import uuid
import zoneinfo
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath

import ml_dtypes
import numpy as np

import nestsave

INF, NAN = float("inf"), float("nan")

# The vectors name these classes as those of a module `example`.
Mode = enum.Enum("Mode", {"TRAIN": 1, "PAIR": (1, "a"), "LISTED": [1]})
Access = enum.Flag("Access", "READ WRITE")
Pair = collections.namedtuple("Pair", "first second")
Layer = dataclasses.make_dataclass("Layer", ["weight", "late"])
Settings = type("Settings", (dict,), {})
Scaled = type("Scaled", (), {})
Box = dataclasses.make_dataclass("Box", ["content"])
nestsave.register(Box, to_state=lambda box: box.content, from_state=Box, name="example.Box")


def int16(values):
    return np.array(values, np.int16)


def pair():
    return {"a": int16([[1, 2, 3], [4, 5, 6]]), "b": int16([-1, -2])}


def mixed():
    return {"a": pair()["a"], 7: b"\0\xff", "numbers": [0, -1, 255, 1 << 70]}


def nested(value, wrap, depth):
    return functools.reduce(lambda inner, _: wrap(inner), range(depth), value)


def neutral_kinds(loaded):
    point = nestsave.record("Point", ["x", "a/b", ""])(1, 2, 3)
    assert vars(loaded["record"]) == {"note": "n"}
    return {
        "omitted": None,
        "tensor": int16([-1, -2]),
        "list": [1, "two"],
        "tuple": (3.0,),
        "ranks": [10, None],
        "record": point,
        "static": "relu",
        "empty": [[], (), {}, nestsave.record("Unit", [])()],
    }


def plain_values(_):
    powers = [1 << bits for bits in (5, 7, 8, 15, 16, 31, 32, 53, 63, 64, 200)]
    (marked,) = struct.unpack("<d", struct.pack("<Q", 0xFFF8_0000_0000_0123))
    return {
        "integers": [0] + [number for n in powers for number in (n - 1, n, -n - 1, -n)],
        "floats": [0.0, -0.0, 1.0, 0.1, 5e-324, INF, -INF, NAN, marked],
        "others": [
            None,
            False,
            True,
            "",
            "a\0b",
            "é€😀",
            chr(0xD800),
            chr(0xD83D) + chr(0xDE00),
            "x" * 256,
            b"",
            b"\0\xff",
        ],
    }


def keys(_):
    plain = [
        "z",
        "",
        "a/b",
        ".",
        "#0",
        "1",
        1,
        b"1",
        -(1 << 70),
        2.5,
        None,
        False,
        chr(0xDC80),
        float("nan"),
        float("nan"),
    ]
    return {key: number for number, key in enumerate([*plain, (), (1, ("x", None))])}


def _dtype(name):
    """A type that neither NumPy nor ml_dtypes has here is a structure of one opaque field."""
    sizes = {"float4_e2m1fn_x2": 1, "complex32": 4, "bcomplex32": 4, "float80": 16, "float128": 16}
    sizes |= {"complex160": 32, "complex256": 32}
    own = {63: ("float80", "complex160"), 112: ("float128", "complex256")}.get(np.finfo(np.longdouble).nmant, ())
    if name in own:
        return np.dtype("gG"[own.index(name)])
    return np.dtype(getattr(ml_dtypes, name, [(name, f"V{sizes[name]}")] if name in sizes else name))


def dtypes(loaded):
    assert len(loaded) == 77
    narrow = (
        "bool",
        "int1",
        "int2",
        "int4",
        "uint1",
        "uint2",
        "uint4",
        "float4_e2m1fn",
        "float6_e2m3fn",
        "float6_e3m2fn",
    )
    expected = {}
    for name in loaded:
        data = b"\0\1" if name in narrow else bytes(range(1, 65))
        expected[name] = np.array(["é😀", "a"], name) if name.endswith("U2") else np.ndarray(2, _dtype(name), data)
    return expected


def structures(loaded):
    def placed(size, **fields):
        formats, offsets = zip(*fields.values())
        return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets, "itemsize": size})

    layouts = {
        "packed": np.dtype([("a", "u1"), ("b", ">f4")]),
        "aligned": np.dtype([("a", "u1"), ("b", "i4")], align=True),
        "aligned elsewhere": placed(12, a=("u1", 0), b=("f8", 4)),
        "titled": np.dtype([(("A title", "a"), ml_dtypes.bfloat16)]),
        "array": np.dtype([("a", "i2", (2, 3))]),
        "nested": placed(3, inner=([("x", "S2")], 1)),
        "overlapping": placed(4, high=("u2", 2), whole=("u4", 0)),
        "empty": np.dtype([]),
    }
    assert loaded["aligned"].dtype.isalignedstruct
    return {name: np.ndarray(2, dtype, bytes(range(24))) for name, dtype in layouts.items()}


def ties(loaded):
    assert loaded[0] is loaded[2] and not np.shares_memory(loaded[0], loaded[3])
    a, b = pair().values()
    return [a, b, a, a]


def at_the_limits(_):
    return {
        "axes": np.full([1] * 64, 5, np.int16),
        "dtype": np.frombuffer(b"\7", nested("u1", lambda inner: [("a", inner)], 16)),
        nested(0, lambda inner: (inner,), 16): 1,
        ("k" * 65508,): 2,
    }


def unknown_kinds(loaded):
    symbol, (_, last) = list(loaded)[-1], loaded.popitem()
    value, record, box = map(loaded.pop, ("value", "record", "box"))
    assert (symbol.value, last) == ("k", 6)
    assert (value.name, value.value) == ("UnitRange", {"start": 1.5, "stop": [3, b"\1", 1 << 70]})
    assert (type(record).__name__, record._asdict(), record.extra) == ("Dense", {"σ": 3}, 4)
    assert (type(box).__name__, box._asdict()) == ("RefValue", {"x": 5, "lock": False})
    if hasattr(loaded["cupy"], "get"):
        loaded["cupy"] = loaded["cupy"].get()
    return {"tensor": pair()["b"], "sequence": [1], "map": {"k": 2}, "cupy": pair()["a"]}


def grids(_):
    grid, cube = int16(range(9)).reshape(3, 3), int16(range(8)).reshape(2, 2, 2)
    return {"grid": grid, "cube": cube, "single": pair()["b"], "scalar": int16(5), "piece": grid[1:, :2]}


def numbers(loaded):
    assert loaded["tie"] is loaded["float32"]
    names = ("bool", "int8", "int64", "uint16", "float16", "float32", "float64", "complex64")
    return {name: np.arange(4).reshape(2, 2).astype(name) for name in names} | {
        "bfloat16": np.frombuffer(b"\xc0\x3f\x00\xc0", ml_dtypes.bfloat16),
        "tie": np.array([[0, 1], [2, 3]], np.float32),
        "scalar": np.full((), 2.5),
        "empty": np.empty((0, 3), np.int32),
        "a/b": np.array([[0, 3], [1, 4], [2, 5]], np.uint8),
    }


def crowd(_):
    return [np.array([n] * (n % 5 + 2), np.float64 if n % 2 else np.int32) for n in range(300)]


def zstd_chunks(_):
    counting = {name: np.arange(2501).astype(name) for name in ("uint8", "int16", "int32", "int64", "complex128")}
    return counting | {"noise": np.array(list(hashlib.shake_128(b"noise").digest(4099)), np.uint8)}


def step(number, _):
    trained = np.array([0] * 32767 + [number], np.int32)
    return {"frozen": np.arange(32768, dtype=np.int32), "trained": trained, "step": number}


def sharded(_):
    import torch

    firsts = {"rows": 4.0, "columns": 7.0, "replicated": 10.0}
    tensors = {name: torch.arange(first, first + 15).reshape(5, 3) for name, first in firsts.items()}
    return tensors | {"step": 7, "position": [0, 100], "last": True}


def python_values(loaded):
    assert loaded.pop("code").name == "math.sqrt"
    # Equality overlooks these.
    assert (loaded["zoned"].fold, loaded["zoned"].tzinfo.key, loaded["zone"].tzname(None)) == (1, "Europe/Paris", "NST")
    assert str(loaded["numbers"][0]) == "-1.50"
    return {
        "builtins": [
            complex(1, -0.0),
            bytearray([0, 97]),
            ...,
            range(1, 1 << 70, 3),
            {1, "a", (2,)},
            frozenset([None]),
        ],
        "types": [bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset],
        "date": dt.date(2024, 2, 29),
        "naive": dt.datetime.fromisoformat("2024-02-29T01:02:03.000004"),
        "zoned": dt.datetime(2023, 10, 29, 1, 30, tzinfo=dt.UTC).astimezone(zoneinfo.ZoneInfo("Europe/Paris")),
        "time": dt.time.fromisoformat("23:59Z"),
        "zone": dt.timezone(dt.timedelta(minutes=-210)),
        "duration": dt.timedelta(days=-1, seconds=2, microseconds=3),
        "numbers": [Decimal("-1.5"), Fraction("-1/3"), uuid.UUID("00000000-0000-0000-0000-000000000005")],
        "paths": [Path("a", "b"), PurePosixPath("/a/b"), PureWindowsPath("C:\\a")],
        "enums": [Mode.TRAIN, Mode.PAIR, Mode.LISTED, Access(3), Access(0)],
        "keys": {(1, ("a",)): 0, frozenset([2]): 1, Mode.TRAIN: 2, dt.date(2000, 1, 1): 3, int: 4},
    }


def python_containers(loaded):
    layer, partial = loaded.pop("dataclass"), loaded.pop("partial")
    assert type(layer) is Layer and list(vars(layer)) == ["weight", "note"] and layer.note == "extra"
    assert (layer.weight.dtype, layer.weight.tolist()) == (np.int8, [1, 2])
    assert type(partial) is functools.partial
    assert (partial.func.name, partial.args, partial.keywords) == ("math.isclose", (1.0,), {"rel_tol": 0.5})
    assert vars(loaded["subclass"]) == {"rate": 0.5, "origin": "file"} and vars(loaded["mirror"]) is loaded["mirror"]
    assert (loaded["deque"].maxlen, loaded["defaultdict"].default_factory) == (5, list)
    return {
        "ordered": collections.OrderedDict([("b", 1), ("a", 2)]),
        "namedtuple": Pair(1, [2]),
        "namespace": types.SimpleNamespace(b=1, a=2),
        "slice": np.s_[1::-1],
        "state": {"count": 3},
        "registered": Box([1, 2]),
        "subclass": Settings(rate=0.5),
        "mirror": Settings(depth=2),
        "deque": collections.deque([1, 2]),
        "defaultdict": collections.defaultdict(list, a=[1]),
    }


def unravelled(axes):
    assert type(axes) is nestsave.Axes
    return axes.unravel(np.arange(7, dtype=np.float32))


def numpy_kinds(loaded):
    masked = loaded.pop("masked")
    assert (type(masked), masked.dtype, masked.data.tolist()) == (np.ma.MaskedArray, np.int16, [1, 2])
    assert (masked.mask.tolist(), masked.fill_value, masked.hardmask) == ([False, True], 9, True)
    return {
        "matrix": np.int8([[1, 2]]).view(np.matrix),
        "recarray": np.rec.fromarrays([int16([1]), np.float32([2.5])], names="a,b"),
        "objects": np.array([1, "a", None, 2.5], object).reshape(2, 2),
        "strings": np.array(["a", "longer"], np.dtypes.StringDType()),
        "scalars": [
            np.float32(1.5),
            np.bool_(1),
            np.datetime64(19782, "D"),
            ml_dtypes.bfloat16(2),
            np.str_("a"),
            np.bytes_("b"),
        ],
        "dtypes": [np.dtype(">i4"), np.dtype(object), np.dtypes.StringDType(), np.dtype([("a", "2u1")]), np.float16],
    }


def draws(generators):
    """Raw words, whose sequence NumPy and Python keep from release to release."""
    numpy = generators["numpy"]
    return [
        [type(generators[name]) for name in ("python", "numpy", "legacy")],
        generators["python"].random(),
        generators["legacy"].random_sample(),
        [
            (type(bits), bits.random_raw(2), bits.spawn(1)[0].random_raw(2))
            for bits in (numpy.bit_generator, *generators["bits"])
        ],
    ]


def generators(_):
    bits = (np.random.MT19937, np.random.PCG64, np.random.PCG64DXSM, np.random.Philox, np.random.SFC64)
    fresh = {"python": random.Random(5), "numpy": np.random.default_rng(5), "legacy": np.random.RandomState(5)}
    return draws(fresh | {"bits": [cls(5) for cls in bits]})


def torch_kinds(loaded):
    import torch

    sparse, generator = loaded.pop("sparse"), loaded.pop("generator")
    assert [str(tensor.layout) for tensor in sparse] == [
        f"torch.sparse_{x}" for x in ("coo", "csr", "csc", "bsr", "bsc")
    ]
    assert all(tensor.to_dense().tolist() == [[0, 1], [2, 0]] for tensor in sparse)
    assert torch.equal(torch.rand(3, generator=generator), torch.rand(3, generator=torch.Generator().manual_seed(5)))
    assert loaded["model"]._metadata == {"": {"version": 1}}
    group = {"lr": 0.5, "momentum": 0, "dampening": 0, "weight_decay": 0, "nesterov": False, "maximize": False}
    group |= {"foreach": None, "differentiable": False, "fused": None, "params": [0]}
    one = torch.ones(1)
    return {
        "tensors": [
            torch.tensor([1.5, -2]).bfloat16(),
            one.clone().requires_grad_(),
            torch.nn.Parameter(2 * one, False),
            torch.nn.Parameter(3 * one),
        ],
        "values": [torch.half, torch.strided, torch.channels_last, torch.device("cuda", 1), torch.Size((2, 3))],
        "model": collections.OrderedDict(weight=torch.tensor([[1.0, 2.0]])),
        "optimizer": {"state": {}, "param_groups": [group]},
    }


@functools.cache
def import_frameworks():
    """Classes load as themselves only if their modules are imported."""
    import flax.nnx  # noqa: F401
    import jax

    jax.tree_util.register_pytree_node(Scaled, lambda node: ((node.value,), node.unit), lambda *_: Scaled())


def jax_kinds(loaded):
    import jax
    import jax.numpy as jnp
    from flax import core, nnx

    key, scaled, keyed, frozen, state, axes = map(loaded.pop, ("key", "pytree", "keyed", "frozen", "state", "axes"))
    assert key == jax.random.key(5, impl="threefry2x32")
    assert (type(scaled), scaled.unit, scaled.value.dtype, scaled.value.tolist()) == (Scaled, "m", jnp.int32, [3])
    assert (type(keyed).__name__, keyed._asdict(), keyed.aux_data) == ("Hidden", {"0": 4}, "aux")
    assert (type(frozen), dict(frozen)) == (core.FrozenDict, {"a": 1})
    assert (type(state), type(state["w"]), state["w"].tag, state["w"][...].tolist()) == (nnx.State, nnx.Param, "t", [1])
    assert (type(axes), axes.names, axes.value.tolist()) == (core.meta.Partitioned, ("data",), [2])
    assert loaded["weak"].weak_type and not loaded["array"].weak_type
    return {"array": jnp.bfloat16([1.5, -2]), "weak": jnp.float32(2), "type": jnp.float32}


# Each function gets what was loaded. It checks and takes out what `assert_same` cannot, and gives what must be left.
STATES = {
    "example": lambda _: nestsave.record("Layer", "w step")(int16([[1, 2], [3, -1]]), 7),
    "root-value": lambda _: None,
    "root-tensor": lambda _: pair()["a"],
    "neutral-kinds": neutral_kinds,
    "plain-values": plain_values,
    "keys": keys,
    "deep": lambda _: nested(pair()["b"], lambda inner: [inner], 2000),
    "dtypes": dtypes,
    "structures": structures,
    "shapes": lambda _: {
        "scalar": int16(5),
        "empty": int16([]),
        "hollow": np.empty((2, 0, 3), np.int16),
        "vast": np.empty((0, 1 << 60), np.int16),
    },
    "ties": ties,
    "at-the-limits": at_the_limits,
    **dict.fromkeys(("many-types", "parts-in-another-order", "unaligned", "gaps-in-the-stream"), lambda _: pair()),
    **dict.fromkeys(("padded-blocks", "data-files/root"), lambda _: pair()),
    "unknown-entries": lambda _: pair() | {"b": np.array([(-1,), (-2,)], [("x", "i2")])},
    "unknown-kinds": unknown_kinds,
    "widest-messagepack": lambda _: mixed(),
    "binary32": lambda _: {0.25: np.float32([1.5, -0.0, INF, 1e-45, 0.1]).tolist()},
    "zstd-widths": lambda _: np.array(([*range(16)] * 15 + [*b"end"]) * 5, np.uint8),
    "zstd-run-lengths": lambda _: np.zeros(1 << 20, np.uint8),
    "grids": grids,
    "numbers": numbers,
    "blocks": lambda _: np.arange(7 * 11 * 13, dtype=np.int32).reshape(7, 11, 13),
    **dict.fromkeys(("pools", "zstd-pools"), crowd),
    "zstd-chunks": zstd_chunks,
    **{f"history/step-0000000{number}": functools.partial(step, number) for number in (1, 2, 3)},
    "sharded/root": sharded,
    "python-values": python_values,
    "python-containers": python_containers,
    "python-long": lambda _: [("é" + chr(0xD800)) * (1 << 19), b"ab" * (1 << 19), bytearray(1 << 20)],
    "python-axes": lambda _: {"w": np.float32([[0, 1], [2, 3]]), "box": Box(np.float32([4, 5, 6]))},
    "numpy-kinds": numpy_kinds,
    "generators": generators,
    "torch-kinds": torch_kinds,
    "jax-kinds": jax_kinds,
}
# These load as objects that are compared by what they do.
USES = {"python-axes": unravelled, "generators": draws}


def _history(number):
    """A step lists the others from the latest, each by the start of its digest."""
    folder = Path(__file__).parents[2] / "spec/vectors/valid/history"
    earlier = {n: (folder / f"step-0000000{n}.nest").read_bytes()[496:500] for n in range(number - 1, 0, -1)}
    facts = {"step": number, "sequence": number, "time": 1.7e9 + number, "metrics": {"loss": 1 / number}}
    return {"nestsave.history": facts | {"earlier": earlier}}


METADATA = {
    "numbers": {"run": "first", "loss": [0.5, 0.25], 3: {"nested": (None, b"x")}},
    "widest-messagepack": {"note": "é"},
    **{f"history/step-0000000{number}": _history(number) for number in (1, 2, 3)},
}
