"""Saves with each kind of the registry that needs no framework. Files know the classes as those of `example`."""

import collections
import dataclasses
import datetime as dt
import decimal
import enum
import fractions
import functools
import math
import pathlib
import random
import types
import uuid
import zoneinfo
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

import nestsave


class Mode(enum.Enum):
    TRAIN = 1
    PAIR = (1, "a")
    LISTED = [1]  # noqa: RUF012


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Layer:
    weight: Any
    late: Any = dataclasses.field(init=False)


class Settings(dict[str, Any]):
    pass


class Counter:
    def state_dict(self) -> dict[str, int]:
        return {"count": 3}


class Box:
    def __init__(self, content: Any) -> None:
        self.content = content


for _class in (Mode, Access, Pair, Layer, Settings, Counter):
    _class.__module__ = "example"
nestsave.register(Box, to_state=lambda box: box.content, from_state=Box, name="example.Box")


def python_values(path: Path) -> None:
    state = {
        "builtins": [complex(1, -0.0), bytearray(b"\0a"), ..., range(1, 2**70, 3), {1, "a", (2,)}, frozenset({None})],
        "types": [bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset],
        "date": dt.date(2024, 2, 29),
        "naive": dt.datetime(2024, 2, 29, 1, 2, 3, 4),
        "zoned": dt.datetime(2023, 10, 29, 2, 30, fold=1, tzinfo=zoneinfo.ZoneInfo("Europe/Paris")),
        "time": dt.time(23, 59, tzinfo=dt.UTC),
        "zone": dt.timezone(dt.timedelta(hours=-3.5), "NST"),
        "duration": dt.timedelta(-1, 2, 3),
        "numbers": [decimal.Decimal("-1.50"), fractions.Fraction(-1, 3), uuid.UUID(int=5)],
        "paths": [Path("a/b"), pathlib.PurePosixPath("/a/b"), pathlib.PureWindowsPath("C:/a")],
        "enums": [Mode.TRAIN, Mode.PAIR, Mode.LISTED, Access.READ | Access.WRITE, Access(0)],
        "code": math.sqrt,
        "keys": {(1, ("a",)): 0, frozenset({2}): 1, Mode.TRAIN: 2, dt.date(2000, 1, 1): 3, int: 4},
    }
    nestsave.save(path, state)


def python_containers(path: Path) -> None:
    layer, items, whole = Layer(np.array([1, 2], np.int8)), Settings(rate=0.5), Settings(depth=2)
    vars(layer)["note"] = "extra"
    vars(items).update(rate=items["rate"], origin="file")
    whole.__dict__ = whole
    state = {
        "ordered": collections.OrderedDict(b=1, a=2),
        "namedtuple": Pair(1, [2]),
        "dataclass": layer,
        "namespace": types.SimpleNamespace(b=1, a=2),
        "slice": slice(1, None, -1),
        "partial": functools.partial(math.isclose, 1.0, rel_tol=0.5),
        "state": Counter(),
        "registered": Box([1, 2]),
        "subclass": items,
        "mirror": whole,
        "deque": collections.deque([1, 2], 5),
        "defaultdict": collections.defaultdict(list, a=[1]),
    }
    nestsave.save(path, state)


def python_long(path: Path) -> None:
    nestsave.save(path, ["é\ud800" * 2**19, b"ab" * 2**19, bytearray(2**20)], compression="zstd")


def python_axes(path: Path) -> None:
    nestsave.save(path, nestsave.ravel({"w": np.zeros((2, 2), np.float32), "box": Box(np.zeros(3, np.float32))})[1])


def numpy_kinds(path: Path) -> None:
    state = {
        "matrix": np.array([[1, 2]], np.int8).view(np.matrix),
        "recarray": np.array([(1, 2.5)], [("a", "i2"), ("b", "f4")]).view(np.recarray),
        "masked": np.ma.MaskedArray(np.array([1, 2], np.int16), [False, True], fill_value=9, hard_mask=True),
        "objects": np.array([[1, "a"], [None, 2.5]], object),
        "strings": np.array(["a", "longer"], "T"),
        "scalars": [
            np.float32(1.5),
            np.True_,
            np.datetime64("2024-02-29"),
            ml_dtypes.bfloat16(2),
            np.str_("a"),
            np.bytes_(b"b"),
        ],
        "dtypes": [np.dtype(">i4"), np.dtype("O"), np.dtype("T"), np.dtype([("a", "u1", (2,))]), np.float16],
    }
    nestsave.save(path, state)


def generators(path: Path) -> None:
    bits = [getattr(np.random, name)(5) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")]
    state = {
        "python": random.Random(5),
        "numpy": np.random.Generator(np.random.PCG64(5)),
        "legacy": np.random.RandomState(5),
    }
    nestsave.save(path, state | {"bits": bits})
