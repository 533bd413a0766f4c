import shutil
import subprocess
import time

import h5py
import hdf5plugin  # noqa: F401  (registers the zstd filter)
import ml_dtypes
import numpy as np
import pytest
from support import assert_same, blocks, weights

import nestsave
from nestsave.store import layout
from nestsave.store.reader import Reader

needs_tools = pytest.mark.skipif(not shutil.which("h5dump"), reason="needs hdf5-tools")


def test_h5py_reads_tensors_by_name(path, compression):
    state = {
        "w": weights(7, 130, 9),
        "σ²": weights(5001, dtype=np.float64),
        "noise": np.random.default_rng(0).integers(256, size=9001, dtype=np.uint8),
        "sparse": np.eye(99, dtype=np.int16),
        "mask": np.tri(70, dtype=bool),
        "z": weights(999).astype(np.complex128),
        "scalar": np.array(1.5),
        "empty": np.empty((0, 3)),
    }
    half = weights(3001, dtype=ml_dtypes.bfloat16)
    nestsave.save(path, {"m": [state], "half": half, "tied": state["w"]}, compression=compression, chunk_bytes=2000)
    with h5py.File(path) as file:
        assert_same({name: file[f"tensors/m/0/{name}"][...] for name in state}, state)
        assert_same(file["tensors/half"][...].astype(np.float32), half.astype(np.float32))
        assert_same(file["tensors/tied"][...], state["w"])
        assert set(file) == {"tensors", "schema", "nodes", "index"}
    assert all(block.offset % 64 == 0 for block in blocks(path) if compression)


def test_awkward_paths_get_numbered_names(path):
    keys = ["a", "a/b", "", ".", 0, "0", "#1", "x" * 1000, "\0", "c/d"]
    nestsave.save(path, {key: np.array([at]) for at, key in enumerate(keys)})
    with h5py.File(path) as file:
        names = ["a", "#1", "#2", "#3", "0", "#5", "#6", "#7", "#8", "c/d"]
        assert [file["tensors"][name][0] for name in names] == list(range(10))
        assert all(file["tensors"][name].id.get_offset() % 64 == 0 for name in names)


@pytest.mark.parametrize("count, length, pooled", [(256, 4, False), (257, 4, True), (257, 16384, False)])
def test_many_small_tensors_are_pooled(path, compression, count, length, pooled):
    nestsave.save(path, [np.full(length, n, np.float32) for n in range(count)], compression=compression)
    with h5py.File(path) as file:
        assert ("pool" in file, "tensors" in file) == (pooled, not pooled)
        if pooled:
            assert_same(file["pool/float32"][...], np.arange(count, dtype=np.float32).repeat(length))
            assert bool(file["pool/float32"].chunks) == bool(compression)


def test_enough_datasets_that_hdf5_rereads_its_own_structures(path):
    state = {f"g{n % 3000}/w{n}": np.array([n], np.int32).repeat(20) for n in range(9000)}
    nestsave.save(path, state, chunk_bytes=64, durable=False)
    nestsave.verify(path)
    with h5py.File(path) as file:
        assert all(file["tensors"][name][-1] == value[0] for name, value in state.items())


def test_bytes_depend_on_nothing_but_the_input(tmp_path, compression):
    state = {"a": {"b": [weights(700_000, seed=n) for n in range(5)]}, "c": np.zeros(999_999)}
    nestsave.save(tmp_path / "1", state, compression=compression, threads=1)
    time.sleep(1.1)
    nestsave.save(tmp_path / "7", state, compression=compression, threads=7)
    assert (tmp_path / "1").read_bytes() == (tmp_path / "7").read_bytes()


def test_tables_lie_together(path, compression):
    nestsave.save(path, [weights(100_000, seed=n) for n in range(9)], compression=compression)
    with Reader(path) as reader:
        first, *_, last = sorted(reader.header.tables)
        assert last.offset - first.offset < 8192


@needs_tools
def test_h5dump_reads_a_tensor(path):
    nestsave.save(path, {"h.0": {"w": np.array([1.5, 2.5], np.float32)}})
    assert "1.5, 2.5" in subprocess.check_output(["h5dump", "-d", "/tensors/h.0/w", path], text=True)


@needs_tools
def test_repacked_file_is_recognised(path, tmp_path):
    nestsave.save(path, {"w": weights(1000)})
    subprocess.run(["h5repack", path, tmp_path / "repacked"], check=True)
    with pytest.raises(nestsave.CorruptFileError, match="h5repack"):
        nestsave.load(tmp_path / "repacked")


def test_file_extended_by_h5py_is_recognised(path):
    nestsave.save(path, {"w": weights(1000)})
    with h5py.File(path, "r+") as file:
        file["more"] = np.ones(1000)
    with pytest.raises(nestsave.CorruptFileError, match="rewrote"):
        nestsave.load(path)


def test_a_remembered_layout_gives_the_bytes_of_a_new_one(tmp_path):
    def saved(state, *, anew):
        if anew:
            layout.whole.cache_clear()
        nestsave.save(tmp_path / "a.nest", state)
        return (tmp_path / "a.nest").read_bytes()

    def state(seed=0, name="w", dtype=np.float32, shape=(50, 6), note=""):
        return {name: weights(*shape, dtype=dtype, seed=seed), "big": weights(2_500_001, seed=seed), "note": note}

    saved(state(), anew=True)
    assert saved(state(seed=1), anew=False) and layout.whole.cache_info().hits == 1
    for change in ({"seed": 2}, {"name": "v"}, {"dtype": np.int32}, {"shape": (6, 50)}, {"note": "longer"}):
        saved(state(), anew=True)
        assert saved(state(**change), anew=False) == saved(state(**change), anew=True)
