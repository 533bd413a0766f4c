"""A plain process is a job of one rank."""

import os
import shutil

import numpy as np
import pytest
from support import assert_same, flip, run

import nestsave


@pytest.mark.parametrize("state", [None, {}, np.zeros((0, 2)), {"w": np.arange(5.0), ("a", 1): [1, "x" * 2**20]}])
def test_round_trip(tmp_path, state, compression):
    nestsave.save_sharded(tmp_path / "new" / "directory", state, compression=compression)
    nestsave.verify(tmp_path / "new" / "directory")
    assert_same(nestsave.load(tmp_path / "new" / "directory"), state)


def test_a_save_removes_only_the_shards_that_no_root_names(tmp_path):
    nestsave.save_sharded(tmp_path, np.zeros(3))
    shutil.copy(tmp_path / "root.nest", tmp_path / "copy.nest")
    (tmp_path / "notes.nestdata").write_text("mine")
    for value in (1, 2):
        nestsave.save_sharded(tmp_path, np.full(3, value))
    assert len(os.listdir(tmp_path)) == 5
    assert (nestsave.load(tmp_path)[0], nestsave.load(tmp_path / "copy.nest")[0]) == (2, 0)


def test_a_failed_save_keeps_the_shards_of_a_damaged_root(tmp_path):
    nestsave.save_sharded(tmp_path, np.zeros(3))
    flip(tmp_path / "root.nest", 20)
    before = os.listdir(tmp_path)
    with pytest.raises(ZeroDivisionError):
        nestsave.save_sharded(tmp_path, np.ones(3), progress=lambda *_: 1 / 0)
    assert os.listdir(tmp_path) == before


def test_an_object_store_holds_a_sharded_checkpoint(tmp_path):
    url = f"memory://{tmp_path.name}/checkpoint"
    for value in (1, 2):
        nestsave.save_sharded(url, {"w": np.full(3, value)})
    nestsave.verify(url)
    assert nestsave.load(url)["w"].tolist() == [2, 2, 2]
    assert len(pytest.importorskip("fsspec").filesystem("memory").ls(url)) == 2


def test_there_may_be_more_data_files_than_the_soft_limit_allows(tmp_path):
    history, state = nestsave.History(tmp_path, incremental=True, sharded=True, durable=False), {}
    for step in range(40):
        state[step] = np.full(3, step)
        history.save(step, state)
    code = """
        import resource, sys, nestsave
        resource.setrlimit(resource.RLIMIT_NOFILE, (30, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
        print(sum(array[0] for array in nestsave.load(sys.argv[1]).values()))
    """
    assert int(run(code, history.path(39)).stdout) == sum(range(40))


def test_bad_arguments(tmp_path, path):
    nestsave.save(path, 1)
    with pytest.raises(OSError, match=r"state\.nest"):
        nestsave.save_sharded(path, 2)
    with pytest.raises(TypeError, match=r"save_sharded\(directory, state\)"):
        nestsave.save_sharded({}, tmp_path)
    with pytest.raises(ValueError, match="timeout"):
        nestsave.save_sharded(tmp_path, 2, timeout=0)
    with pytest.raises(nestsave.UnsupportedTypeError, match="cannot save a/0"):
        nestsave.save_sharded(tmp_path, {"a": [object()]})
    with pytest.raises(IsADirectoryError):
        nestsave.load(tmp_path)
    assert nestsave.load(path) == 1
