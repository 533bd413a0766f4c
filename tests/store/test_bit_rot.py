"""Damage each byte of small files, and cut them at each length."""

import os
import random

import numpy as np
import pytest
from effort import scaled, tally
from support import assert_same, blocks, weights

import nestsave

SMALL = {
    "plain": ({"w": weights(40), "n": [1, "a"]}, {}),
    "compressed": ({"w": weights(601), "z": np.zeros(999)}, {"compression": "zstd", "chunk_bytes": 2000}),
    "pooled": ({f"w{number or ''}": np.array([number], np.uint16) for number in range(260)}, {}),
}


def flips(path, step=1):
    """Changes one byte at a time: by a random bit, or in the long mode by its first, its last and all."""
    bits = random.Random(0)
    with open(path, "r+b", buffering=0) as file:
        for offset, byte in list(enumerate(file.read()))[::step]:
            for mask in scaled([1 << bits.randrange(8)], [1, 128, 255]):
                os.pwrite(file.fileno(), bytes([byte ^ mask]), offset)
                yield offset
                tally["bytes flipped"] += 1
            os.pwrite(file.fileno(), bytes([byte]), offset)


def truncations(path, step=1):
    for length in reversed(range(0, path.stat().st_size, step)):
        os.truncate(path, length)
        yield length
        tally["truncations"] += 1


def refusal(read, expected):
    """The error of a read, or None if it gave the right value."""
    try:
        assert_same(read(), expected)
    except nestsave.CorruptFileError as error:
        return error


def slice_of(path):
    with nestsave.open(path) as file:
        return file["w"][::2]


@pytest.mark.parametrize("name", SMALL)
def test_each_flipped_byte_is_caught_and_never_misread(path, name):
    state, options = SMALL[name]
    nestsave.save(path, state, **options)
    in_blocks = {at for block in blocks(path) for at in range(block.offset, block.offset + block.stored)}
    for offset in flips(path):
        with pytest.raises(nestsave.CorruptFileError, match=r"state\.nest: ") as caught:
            nestsave.verify(path, threads=1)
        error = refusal(lambda: nestsave.load(path, threads=1), state)
        if offset in in_blocks:
            for each in filter(None, (error, caught.value)):
                assert each.paths and set(each.paths) <= state.keys() and each.paths[0] in str(each)
            refusal(lambda: nestsave.load(path, mmap=True), state)
            refusal(lambda: slice_of(path), state["w"][::2])


@pytest.mark.parametrize("name", SMALL)
def test_each_truncation_is_named(path, name):
    nestsave.save(path, SMALL[name][0], **SMALL[name][1])
    for length in truncations(path):
        for read in (nestsave.load, nestsave.verify):
            with pytest.raises(nestsave.CorruptFileError, match="truncated" if length else "empty"):
                read(path)


@pytest.mark.parametrize("damage", [flips, truncations])
def test_damage_to_a_data_file_is_caught_and_never_misread(tmp_path, damage):
    state = SMALL["plain"][0]
    nestsave.save_sharded(tmp_path, state)
    (data_file,) = tmp_path.glob("*.nestdata")
    for _ in damage(data_file, scaled(7, 1)):
        with pytest.raises(nestsave.CorruptFileError):
            nestsave.verify(tmp_path)
        refusal(lambda: nestsave.load(tmp_path), state)
