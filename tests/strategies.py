"""Hypothesis strategies for what can be saved. Everything they give comes back the same, as `assert_same` sees it.

`plain_trees` uses only the format's language-neutral core and NumPy's numbers. `trees` adds Python's kinds.
"""

import collections
import dataclasses
import datetime
import enum
import math
import pathlib
import types

import ml_dtypes
import numpy as np
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

import nestsave

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Layer:
    weight: object
    bias: object


class Mode(enum.Enum):
    TRAIN = 1
    TEST = "test"


def filled(dtype, shape, seed, pattern):
    """An array of any bits. Its values come from a seed, since drawing each would keep all arrays tiny."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    data = random.integers(0, 256, math.prod(shape) * dtype.itemsize, np.uint8)
    if pattern == "sparse":
        data[random.random(len(data)) < 0.95] = 0
    elif pattern == "repeating":
        data = np.resize(data[:24], len(data))
    if dtype.kind in "bU":  # not every byte is a value of these
        data = (data[:: dtype.alignment] % 2).astype(np.dtype(f"u{dtype.alignment}").newbyteorder(dtype.byteorder))
    return np.ndarray(shape, dtype, data).copy()


def _relaid(array, layout):
    if not array.ndim or layout == "C":
        return array
    return {"transposed": array.T, "reversed": array[::-1], "strided": array[..., ::2]}[layout]


def arrays_of(dtypes, shapes):
    contents = st.builds(filled, dtypes, shapes, st.integers(0, 255), st.sampled_from(["noise", "sparse", "repeating"]))
    return st.builds(_relaid, contents, st.sampled_from(["C", "transposed", "reversed", "strided"]))


def _containers(inner, keys):
    fields = st.dictionaries(st.text(max_size=4), inner, max_size=4)
    return (
        st.lists(inner, max_size=6)
        | st.lists(inner, max_size=6).map(tuple)
        | st.dictionaries(keys, inner, max_size=6)
        | fields.map(lambda fields: nestsave.record("R", list(fields))(*fields.values()))
    )


def _python_containers(inner):
    return (
        st.dictionaries(keys, inner, max_size=4).map(collections.OrderedDict)
        | st.dictionaries(keys, inner, max_size=4).map(lambda items: collections.defaultdict(list, items))
        | st.dictionaries(st.text(max_size=4), inner, max_size=4).map(lambda names: types.SimpleNamespace(**names))
        | st.lists(inner, max_size=4).map(collections.deque)
        | st.builds(Pair, inner, inner)
        | st.builds(Layer, inner, inner)
    )


number_dtypes = st.sampled_from(
    [
        *map(np.dtype, "? i1 i2 i4 i8 u1 u2 u4 u8 f2 f4 f8 c8 c16".split()),
        *map(np.dtype, (ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)),
    ]
)
dtypes = number_dtypes | npst.scalar_dtypes() | st.sampled_from(["S3", "<U2", ">U1", "V5", "i2,>f4", "u1,(2,)f2"])
# The second kind is past the size from which tensors are compressed.
shapes = npst.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6) | st.sampled_from(
    [(2049,), (33, 65), (3, 1, 700), (700, 3), (5, 7, 9, 11)]
)
number_arrays = arrays_of(number_dtypes, shapes)
arrays = arrays_of(dtypes, shapes)
# Enough tensors for a file to pool them.
crowds = st.builds(filled, number_dtypes, st.just((260, 2)), st.integers(0, 255), st.just("noise")).map(list)
ties = number_arrays.map(lambda array: [array, array])

texts = st.text(st.characters(exclude_categories=()), max_size=8)  # also lone surrogates
scalars = st.none() | st.booleans() | st.integers() | st.floats() | texts | st.binary(max_size=8)
plain_keys = st.integers() | texts | st.sampled_from(["a", "a/b", "0", "#0", "", ".", ".."])
keys = plain_keys | st.none() | st.binary(max_size=2) | st.sampled_from(Mode) | st.tuples(plain_keys, plain_keys)
values = st.one_of(
    st.complex_numbers(),
    st.binary(max_size=8).map(bytearray),
    st.sets(keys, max_size=4),
    st.frozensets(keys, max_size=4),
    st.builds(range, st.integers(), st.integers(), st.integers(min_value=1)),
    st.datetimes(timezones=st.none() | st.just(datetime.UTC)),
    st.dates() | st.times() | st.timedeltas(),
    st.decimals(allow_nan=False) | st.fractions() | st.uuids(),
    st.text("a/. é", max_size=6).map(pathlib.PurePosixPath),
    st.sampled_from(Mode) | number_dtypes,
    arrays_of(number_dtypes, st.just(())).map(lambda array: array[()]),
)

# `flatmap` keeps each branch as likely as the next, where `|` would merge them and leave few tensors.
plain_trees = st.recursive(
    st.sampled_from([scalars, number_arrays, number_arrays, ties]).flatmap(lambda branch: branch),
    lambda inner: _containers(inner, plain_keys),
    max_leaves=20,
)
trees = st.recursive(
    st.sampled_from([scalars, values, arrays, arrays, ties | crowds]).flatmap(lambda branch: branch),
    lambda inner: _containers(inner, keys) | _python_containers(inner),
    max_leaves=20,
)
metadata = st.dictionaries(keys, scalars | values | st.lists(scalars, max_size=3), max_size=3)

_layouts = {"chunk_bytes": st.integers(20, 5000), "threads": st.integers(1, 5)}
save_options = st.fixed_dictionaries({}, optional=_layouts) | st.fixed_dictionaries(
    {"compression": st.just("zstd")}, optional={**_layouts, "level": st.integers(1, 9)}
)
load_options = st.fixed_dictionaries(
    {}, optional={"mmap": st.booleans(), "verify": st.booleans(), "threads": st.integers(1, 5)}
)
