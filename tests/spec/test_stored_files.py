"""The library against the vectors."""

import sys

import numpy as np
import pytest
from spec.listed import FACTS, FOLDER, INVALID, VALID, twin
from support import assert_same
from xxhash import xxh3_128_hexdigest

import nestsave
from spec import expected

pytestmark = pytest.mark.filterwarnings("ignore:.*cupy", "ignore:Sparse")


def short(name):
    return name.removeprefix("valid/").removesuffix(".nest")


@pytest.mark.parametrize("mmap", [False, True], ids=["read", "mapped"])
@pytest.mark.parametrize("name", VALID)
def test_a_valid_vector_loads_as_its_values(name, mmap, monkeypatch):
    monkeypatch.setitem(sys.modules, "example", expected)
    if "jax" in name:
        expected.import_frameworks()
    loaded = nestsave.load(FOLDER / name, mmap=mmap)
    if short(name) in expected.USES:
        loaded = expected.USES[short(name)](loaded)
    assert_same(loaded, expected.STATES[short(name)](loaded))


@pytest.mark.parametrize("name", VALID)
def test_a_valid_vector_verifies_and_opens(name):
    nestsave.verify(FOLDER / name)
    contents = twin(name)
    wanted = [
        contents["tensors"][row] for core, kind, _, row in contents["state"] if core == "tensor" and kind != "python"
    ]
    with nestsave.open(FOLDER / name) as file:
        assert_same(file.metadata, expected.METADATA.get(short(name), {}))
        for path, tensor in zip(file.paths(), wanted, strict=True):
            array = np.asarray(file[path])
            data = bytes(np.frombuffer(array, np.uint8)) if array.nbytes else b""
            assert list(array.shape) == [n if type(n) is int else int(n["int"], 16) for n in tensor["shape"]]
            assert (
                data.hex() == tensor["bytes"] if "bytes" in tensor else xxh3_128_hexdigest(data) == tensor["checksum"]
            )


def test_the_stored_steps_are_a_history():
    history = nestsave.History(FOLDER / "valid/history", keep_best=("loss", "max", 3))
    assert (history.steps(), history.latest(), history.best(), history.load()["step"]) == ([1, 2, 3], 3, 1, 3)


def test_the_stored_shards_load_for_each_rank():
    assert [nestsave.load(FOLDER / "valid/sharded", at="position", from_rank=rank) for rank in (0, 1)] == [0, 100]


@pytest.mark.parametrize("name", INVALID)
def test_an_invalid_vector_is_refused(name):
    check = FACTS[name]["check"]
    with pytest.raises(nestsave.NestsaveError) as caught:
        (nestsave.verify if check == "verify" else nestsave.load)(FOLDER / name)
    assert isinstance(caught.value, nestsave.LimitError) == (check == "limit")


def test_a_title_that_no_file_may_hold_is_not_saved(path):
    with pytest.raises(nestsave.UnsupportedTypeError, match="title"):
        nestsave.save(path, np.zeros(1, [((1, "a"), "u1")]))


def test_a_structure_stays_aligned_after_an_equal_one_that_is_not(again):
    for aligned in (False, True):
        assert again(np.zeros(1, np.dtype("i2,i2", align=aligned))).dtype.isalignedstruct == aligned
