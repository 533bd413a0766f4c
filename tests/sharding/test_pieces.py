"""The format's pieces, in roots that one process forges."""

import itertools

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import forge

import nestsave
from nestsave.checkpoint import Checkpoint
from nestsave.progress import Meter
from nestsave.store import arrays
from nestsave.store.reader import Request
from nestsave.tensors import dtypes, regions
from nestsave.tensors.source import Deferred


def save_in_pieces(path, whole, edges, **options):
    """Save the cells of a grid as tensors after an empty one, then make that one their whole."""
    cells = itertools.product(*(itertools.starmap(slice, itertools.pairwise(axis)) for axis in edges))
    nestsave.save(path, {"w": np.empty(0, "i1"), "cells": [whole[cell].copy() for cell in cells]}, **options)

    def join(index):
        index["forms"][0] = [dtypes.encode(whole.dtype), whole.shape]
        index.update(features=[*index["features"], "pieces"], pieces=[[0, [len(axis) - 1 for axis in edges]]])

    forge(path, index=join)


class Runs(Deferred):
    """Takes runs of bytes only, as memory on a device does."""

    def __init__(self, dtype, shape):
        super().__init__(dtype, shape)
        self.values = np.zeros(shape, dtype)

    def fill(self, start, out):
        out[:] = dtypes.as_bytes(self.values)[start : start + len(out)]

    def put(self, start, data):
        dtypes.as_bytes(self.values)[start : start + len(data)] = data


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), min_size=1, max_size=3), st.data())
def test_any_box_of_any_grid_reads_as_in_numpy(path, lengths, data):
    edges = [list(itertools.accumulate(axis, initial=0)) for axis in lengths]
    shape = tuple(axis[-1] for axis in edges)
    whole = np.arange(np.prod(shape), dtype=np.int16).reshape(shape)
    save_in_pieces(path, whole, edges, chunk_bytes=data.draw(st.sampled_from([2, 14, 1000])), durable=False)
    assert np.array_equal(nestsave.load(path, at="w"), whole)
    key = tuple(data.draw(st.slices(length)) for length in shape)
    with nestsave.open(path) as file:
        assert np.array_equal(file["w"][key], whole[key])
    box = tuple(range(data.draw(st.integers(0, length - 1)), length) for length in shape)
    with Checkpoint(path) as checkpoint:
        reader, request, out = checkpoint.reader, Request(), Runs(whole.dtype, regions.extent(box))
        if arrays.want_box(reader, request, 0, box, out):
            reader.read(request, verify=True, threads=1, meter=Meter())
        else:
            arrays.put_box(reader, 0, box, out, threads=1, meter=Meter())
        assert np.array_equal(out.values, whole[regions.slices(box)])
        start = 2 * data.draw(st.integers(0, whole.size - 1))
        arrays.stored(reader, 0).fill(start, rest := np.empty(whole.nbytes - start, np.uint8))
        assert rest.tobytes() == whole.tobytes()[start:]


@pytest.fixture
def pieced(path):
    save_in_pieces(path, np.arange(20.0).reshape(4, 5), [[0, 1, 4], [0, 2, 5]])
    return path


@pytest.mark.parametrize(
    "change",
    [
        lambda index: index["forms"][0].__setitem__(1, [5, 5]),
        lambda index: index["forms"][0].__setitem__(1, [2**30, 2**20]),
        lambda index: index["forms"][0].__setitem__(0, "int64"),
        lambda index: index["forms"][4].__setitem__(1, [3, 2]),
        lambda index: index["forms"][4].__setitem__(1, [9]),
        lambda index: index.update(pieces=[[0, [4, 1]]]),
        lambda index: index.update(pieces=[[0, [1, 2]]]),
        lambda index: index.update(pieces=[[0, [4]]]),
    ],
)
def test_pieces_that_do_not_cover_a_tensor_are_named(pieced, change):
    forge(pieced, index=change)
    with pytest.raises(nestsave.CorruptFileError, match=r"do not cover w$"):
        nestsave.open(pieced)


@pytest.mark.parametrize(
    "pieces",
    [None, [[0]], [[-1, [2, 2]]], [[0, [2, 3]]], [[0, [0, 2]]], [[0, [2.0, 2]]], [[0, [2, 2]], [1, [1, 1]]], [[0, 4]]],
)
def test_an_impossible_table_is_refused(pieced, pieces):
    forge(pieced, index=lambda index: index.update(pieces=pieces))
    with pytest.raises(nestsave.CorruptFileError, match="/index is invalid"):
        nestsave.load(pieced)
