import os
import shutil

import h5py
import hdf5plugin  # noqa: F401  (registers the zstd filter)
import numpy as np
import pytest
from support import assert_same, blocks, flip, weights

import nestsave
from nestsave import History


def data_files(directory):
    return {path: path.stat().st_size for path in directory.glob("*.nestdata")}


def written_by(directory, save):
    before = data_files(directory)
    save()
    return sum(size for path, size in data_files(directory).items() if path not in before)


def test_only_changed_blocks_are_written(tmp_path, compression):
    run = History(tmp_path, incremental=True, compression=compression, chunk_bytes=40_000)
    state = {"base": weights(100, 10_001), "head": weights(1000), "zeros": np.zeros(50_000), "none": np.empty(0)}
    state["small"] = [weights(100, seed=n) for n in range(300)]
    run.save(0, state)
    for step in range(1, 4):
        state["head"] += 1
        state["base"][step, -1] = state["base"][50, 0] = step
        assert 0 < written_by(tmp_path, lambda step=step: run.save(step, state)) < 160_000
        nestsave.verify(run.path(step))
        assert_same([run.load(), run.load(mmap=True)], [state, state])
    assert written_by(tmp_path, lambda: run.save(4, state)) == 0
    with nestsave.open(run.path(3)) as file:
        assert_same(file["base"][::7, -1], state["base"][::7, -1])
    for path in data_files(tmp_path):
        nestsave.verify(path)
    with h5py.File(max(data_files(tmp_path), key=os.path.getsize)) as file:
        assert_same(file["tensors/base"][...], weights(100, 10_001))


def test_saving_a_number_again_harms_no_other_step(tmp_path):
    run = History(tmp_path, incremental=True)
    for step, seed in ((1, 0), (2, 0), (1, 5)):
        run.save(step, weights(1000, seed=seed))
    assert_same([run.load(1), run.load(2)], [weights(1000, seed=5), weights(1000)])


def test_a_mostly_dead_file_is_rewritten_once_and_goes(tmp_path):
    run = History(tmp_path, incremental=True, keep_last=1)
    sizes = []
    for step in range(4):
        state = {"frozen": weights(100_000, seed=9), "trained": weights(300_000, seed=step)}
        sizes.append(written_by(tmp_path, lambda step=step, state=state: run.save(step, state)) // 100_000)
        assert sum(data_files(tmp_path).values()) < 1_650_000
        assert_same(run.load(), state)
    assert sizes == [16, 16, 12, 12]


@pytest.mark.parametrize("harm", ["flip", "delete"])
def test_damage_does_not_spread(tmp_path, harm):
    run = History(tmp_path, incremental=True)
    run.save(1, weights(1_000_000))
    (data,) = data_files(tmp_path)
    flip(data, blocks(data)[1].offset) if harm == "flip" else data.unlink()
    run.save(2, weights(1_000_000))
    assert_same(run.load(), weights(1_000_000))
    with pytest.raises(nestsave.CorruptFileError, match="damaged" if harm == "flip" else f"{data.name} is missing"):
        run.load(1)


def test_a_data_file_must_be_the_right_one_and_in_the_directory(tmp_path):
    for name, seed in (("a", 0), ("b", 1)):
        History(tmp_path / name, incremental=True).save(1, weights(9, seed=seed))
    (ours,), (theirs,) = data_files(tmp_path / "a"), data_files(tmp_path / "b")
    moved = ours.rename(tmp_path / "outside")
    ours.symlink_to(moved)
    with pytest.raises(nestsave.CorruptFileError, match="symbolic link"):
        History(tmp_path / "a").load()
    ours.unlink()
    shutil.copy(theirs, ours)
    with pytest.raises(nestsave.CorruptFileError, match="another save"):
        History(tmp_path / "a").load()


def test_an_open_step_outlasts_its_replacement(tmp_path):
    run = History(tmp_path, incremental=True)
    run.save(0, [np.ones(9)])
    with nestsave.open(run.path(0)) as file:
        run.save(0, [np.zeros(9)])
        assert_same(file[0][:], np.ones(9))


def test_scattered_changes_do_not_pile_up_data_files(tmp_path):
    run, state = History(tmp_path, incremental=True, keep_last=1), [weights(99, seed=n) for n in range(100)]
    for step in range(45):
        state[step] += 1
        run.save(step, state)
        assert len(data_files(tmp_path)) <= 32
    assert_same(run.load(), state)
