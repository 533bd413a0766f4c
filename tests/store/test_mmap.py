import dataclasses
import errno
import mmap
import os

import numpy as np
import pytest
from support import assert_same, blocks, flip, weights

import nestsave
from nestsave.store.reader import Reader


def test_views_never_change_the_file_nor_change_with_it(path, compression):
    state = {"w": weights(600_000), "small": [weights(3, seed=n) for n in range(300)], "none": np.empty(0)}
    nestsave.save(path, state, compression=compression)
    before = path.read_bytes()
    first, second = nestsave.load(path, mmap=True), nestsave.load(path, mmap=True)
    first["w"][:] = first["small"][0][:] = 0
    assert path.read_bytes() == before
    nestsave.save(path, [second["w"] * 2, second])
    assert_same(second, state)


def test_mapping_is_verified_unless_that_is_turned_off(path):
    nestsave.save(path, {"w": np.zeros(3_000_000, np.uint8)})
    lazy = nestsave.load(path, mmap=True, verify=False)["w"]
    flip(path, blocks(path)[2].offset)
    assert lazy[2 << 20] == 16  # it was not read until now
    with pytest.raises(nestsave.CorruptFileError, match=r"in w\."):
        nestsave.load(path, mmap=True)


def test_torch_tensors_are_views_too(path):
    nestsave.save(path, np.zeros(10_000, np.uint8))
    tensor = nestsave.load(path, mmap=True, to="torch")
    flip(path, blocks(path)[0].offset)
    assert tensor[0] == 16


def test_file_system_without_mmap(path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENODEV, "No such device")

    nestsave.save(path, weights(100))
    monkeypatch.setattr(mmap, "mmap", refuse)
    assert_same(nestsave.load(path, mmap=True), weights(100))


def test_file_larger_than_memory(path):
    nestsave.save(path, weights(100))
    length = 2 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
    with Reader(path) as reader, open(path, "r+b") as file:
        file.write(dataclasses.replace(reader.header, length=length).encode())
        file.truncate(length)
    assert_same(nestsave.load(path, mmap=True), weights(100))
