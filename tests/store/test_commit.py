import concurrent.futures
import errno
import fcntl
import os
import stat
import tempfile
import threading

import numpy as np
import pytest
from support import assert_same, run, weights

import nestsave
from nestsave.store import files


@pytest.mark.parametrize("call", ["flock", "pwrite", "fsync", "replace"])
def test_running_save_is_not_taken_for_a_leftover(path, monkeypatch, call):
    def overtaken(*args):
        patch.undo()
        run("import nestsave, sys; nestsave.save(sys.argv[1], 'other')", path)
        assert nestsave.load(path) == "other"
        return real(*args)

    owner = fcntl if call == "flock" else os
    real = getattr(owner, call)
    with monkeypatch.context() as patch:
        patch.setattr(owner, call, overtaken)
        nestsave.save(path, weights(10))
        assert getattr(owner, call) is real
    assert_same(nestsave.load(path), weights(10))
    assert os.listdir(path.parent) == [path.name]


def test_a_save_inside_a_save_of_the_same_process_does_not_remove_its_file(path):
    nestsave.save(path, weights(10), progress=lambda *_: nestsave.save(path, "other"))
    assert_same(nestsave.load(path), weights(10))


def test_readers_see_one_whole_version_while_processes_save(path):
    nestsave.save(path, [np.zeros(1)] * 2)
    code = """
        import nestsave, numpy, sys
        for n in range(40):
            nestsave.save(sys.argv[1], [numpy.full(200_000 + n, n) for _ in range(4)], durable=False)
    """
    seen = set()
    with concurrent.futures.ThreadPoolExecutor() as pool:
        writers = [pool.submit(run, code, path) for _ in range(2)]
        while not all(writer.done() for writer in writers):
            (version,) = np.unique(nestsave.load(path))
            seen.add(version)
        assert all(writer.result() for writer in writers)
    assert len(seen) > 1
    assert os.listdir(path.parent) == [path.name]


def test_a_tensor_that_changes_during_the_save_still_gives_a_valid_file(path):
    state, done = np.zeros(4_000_000), threading.Event()

    def train():
        while not done.is_set():
            np.add(state, 1, out=state)

    trainer = threading.Thread(target=train)
    trainer.start()
    try:
        nestsave.save(path, state)
    finally:
        done.set()
        trainer.join()
    assert nestsave.load(path).max() <= state[0]


@pytest.mark.parametrize("durable, expected", [(True, ["file", "replace", "directory"]), (False, ["replace"])])
def test_order_of_syncs(path, monkeypatch, durable, expected):
    events, replace = [], os.replace
    monkeypatch.setattr(os, "fsync", lambda fd: events.append("directory" if os.path.isdir(fd) else "file"))
    monkeypatch.setattr(os, "replace", lambda *paths: (events.append("replace"), replace(*paths)))
    nestsave.save(path, 1, durable=durable)
    assert events == expected


def test_mode_follows_the_umask_then_the_old_file(path):
    old = os.umask(0o027)
    try:
        nestsave.save(path, 1)
        assert stat.S_IMODE(path.stat().st_mode) == 0o640
        path.chmod(0o604)
        nestsave.save(path, 2)
        assert stat.S_IMODE(path.stat().st_mode) == 0o604
    finally:
        os.umask(old)


def test_symlinks_home_and_unusual_names(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    name = "é b" + "x" * 250
    (tmp_path / "latest").symlink_to(name)
    nestsave.save("~/latest", 5)
    assert (tmp_path / "latest").is_symlink()
    assert nestsave.load(f"~/{name}") == 5


def test_works_without_locks_hints_or_positional_io(again, monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", refuse)
    monkeypatch.setattr(files, "_POSITIONAL", False)
    for name in ("preadv", "pwrite", "posix_fadvise", "sched_getaffinity"):
        monkeypatch.delattr(os, name, raising=False)
    assert_same(again(weights(3_000_000)), weights(3_000_000))


def test_a_read_only_folder_can_be_read_and_refuses_a_save_by_name():
    code = """
        import nestsave, numpy, os, pytest, sys
        path, other = (os.path.join(sys.argv[1], name) for name in ("step-00000001.nest", "other.nest"))
        nestsave.History(sys.argv[1], incremental=True).save(1, numpy.ones(3))
        for name in os.listdir(sys.argv[1]):
            os.chmod(os.path.join(sys.argv[1], name), 0o444)
        os.chmod(sys.argv[1], 0o555)
        nestsave.load(path, mmap=True)  # imports what it needs while it may
        if not os.getuid():  # root ignores modes
            os.setuid(65534)
        nestsave.verify(path)
        assert nestsave.load(path, mmap=True).sum() == nestsave.History(sys.argv[1]).load().sum() == 3
        for target in (path, other):
            with pytest.raises(PermissionError) as caught:
                nestsave.save(target, 1)
            assert caught.value.filename == target
    """
    with tempfile.TemporaryDirectory() as folder:  # only its owner can reach pytest's
        run(code, folder)


def test_arguments_in_torchs_order_are_explained():
    with pytest.raises(TypeError, match=r"save\(path, state\)"):
        nestsave.save({"a": 1}, "model.nest")
