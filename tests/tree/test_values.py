import argparse
import collections
import datetime as dt
import decimal
import enum
import fractions
import functools
import math
import pathlib
import random
import struct
import types
import uuid
import zoneinfo

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, run

import nestsave


class Colour(enum.Enum):
    RED = 1
    PAIR = (1, "a")
    LIST = [1]  # noqa: RUF012


class Bits(enum.IntFlag):
    A = 1
    B = 2


Empty = collections.namedtuple("Empty", [])

SAME = [
    *({}, [], (), Empty(), "", b"", np.empty((0, 3)), set(), None, ...),
    {0: 1, "0": 2, None: 3, (1, ("a", None)): 4, b"k": 5, "": 6, ".": 7, "a/b": 8, "k" * 100_000: 9, 1.5: 10},
    {Colour.RED: 1, frozenset({1}): 2, 2**80: 3, np.int64(7): 4, dt.date(2020, 1, 1): 5, True: 6, "\0\ud800": 7},
    *(True, 1, 2**63, 2**64, -(2**63) - 1, 2**128 + 1, -(2**20000), -0.0, math.inf, 5e-324),
    struct.unpack("d", struct.pack("Q", 0x7FF8_0000_0000_BEEF))[0],
    *("\udc80 \0 é 😀", complex(-0.0, math.nan), b"\xff\0", bytearray(b"ab")),
    *(b"x" * (1 << 20), "é\udc80" * (1 << 20), bytearray(1 << 20)),
    *(np.float32(1), np.array(1.0), np.float64(1), np.bool_(True), np.str_("a\0"), np.str_(""), np.bytes_(b"a")),
    *(ml_dtypes.bfloat16(1.5), np.datetime64("2020-01-01"), np.timedelta64("NaT"), np.zeros(1, "i4,f8")[0]),
    *({1, "a", (2, 3)}, frozenset({None, Colour.RED}), collections.deque([1, [2]], 5), range(1, 10**30, 3)),
    *(slice(1, None, -1), collections.OrderedDict(b=1, a=2), collections.Counter("abca")),
    *(types.SimpleNamespace(b=1, a=np.ones(2)), argparse.Namespace(lr=0.1), collections.UserDict(a=1)),
    *(Colour.RED, Colour.PAIR, Colour.LIST, Bits.A | Bits.B, Bits(0)),
    *(pathlib.Path("/a/b c"), pathlib.PureWindowsPath("C:/x"), pathlib.PurePosixPath("a")),
    *(dt.date(1, 2, 3), dt.time(1, 2, 3, 4), dt.timedelta(-1, 2, 3), dt.UTC, uuid.UUID(int=5)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), int, list, np.float32, ml_dtypes.bfloat16),
    *(np.dtype("f2"), np.dtype(">i4"), np.dtype(object), np.dtype([("a", "u1", (2,))]), np.dtype("U")),
]


@pytest.mark.parametrize("value", SAME, ids=lambda value: type(value).__name__)
def test_value_comes_back_the_same(again, compression, value):
    assert_same(again(value, compression=compression), value)
    assert_same(again({"in": [value]}, compression=compression), {"in": [value]})


@pytest.mark.parametrize(
    "zone", [None, dt.UTC, dt.timezone(dt.timedelta(hours=-3.5), "NST"), zoneinfo.ZoneInfo("Europe/Oslo")]
)
def test_datetime_keeps_its_zone_and_fold(again, zone):
    moment = dt.datetime(2021, 10, 31, 2, 30, 0, 5, zone, fold=1)
    assert repr(again(moment)) == repr(moment)


def test_containers_keep_their_settings(again):
    ordered = collections.OrderedDict(a=1)
    ordered._metadata = {"": {"version": 1}}
    loaded = again([collections.deque([1], 3), collections.defaultdict(list, a=[1]), ordered])
    assert loaded[0].maxlen == 3
    assert (loaded[1].default_factory, loaded[1]) == (list, {"a": [1]})
    assert (type(loaded[2]), loaded[2]._metadata) == (collections.OrderedDict, ordered._metadata)


def test_other_defaultdict_factories_become_placeholders(again):
    loaded = again(collections.defaultdict(lambda: 1, a=2))
    assert loaded == {"a": 2}
    with pytest.raises(nestsave.UnsupportedTypeError, match="lambda"):
        loaded["b"]


@pytest.mark.parametrize("bits", ["MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"])
def test_numpy_generator_goes_on_with_the_same_stream(again, bits):
    generator = np.random.Generator(getattr(np.random, bits)(5))
    generator.integers(9, size=3, dtype=np.uint32)
    generator.spawn(1)
    loaded = again(generator)
    assert_same(loaded.integers(2**32, size=9, dtype=np.uint32), generator.integers(2**32, size=9, dtype=np.uint32))
    assert loaded.spawn(1)[0].random() == generator.spawn(1)[0].random()


@pytest.mark.parametrize("generator", [random.Random(1), random, np.random.RandomState(1), np.random])
def test_generator_keeps_its_spare_gaussian(again, generator):
    def draw(source):
        return source.gauss() if hasattr(source, "gauss") else source.standard_normal()

    draw(generator)
    loaded = again(generator)
    assert [draw(loaded) for _ in range(3)] == [draw(generator) for _ in range(3)]


def test_code_becomes_a_placeholder_that_saves_again(again, path):
    loaded = again({"f": math.tanh, "c": argparse.ArgumentParser, "p": functools.partial(np.clip, np.ones(2), min=0)})
    assert "math.tanh" in repr(loaded["f"])
    assert "ArgumentParser" in repr(loaded["c"])
    assert_same((loaded["p"].args, loaded["p"].keywords), ((np.ones(2),), {"min": 0}))
    for placeholder in loaded.values():
        with pytest.raises(nestsave.UnsupportedTypeError, match="only a name"):
            placeholder()
    first = path.read_bytes()
    again(loaded)
    assert path.read_bytes() == first


def test_code_that_holds_tensors_is_refused(path):
    matrix = np.ones((2, 2))
    for code in (lambda x: x @ matrix, matrix.sum):
        with pytest.raises(nestsave.UnsupportedTypeError, match=r"layer/f .*holds tensors"):
            nestsave.save(path, {"layer": {"f": code}})


def test_sets_give_the_same_bytes_under_any_hash_seed(tmp_path):
    code = "import nestsave, sys; nestsave.save(sys.argv[1], {*'abcdefgh', 1j, (1, 'x'), frozenset('xyz'), range(2)})"
    for seed in "12":
        run(code, tmp_path / seed, env={"PYTHONHASHSEED": seed})
    assert (tmp_path / "1").read_bytes() == (tmp_path / "2").read_bytes()
