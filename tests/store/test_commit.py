import concurrent.futures
import errno
import fcntl
import itertools
import os
import signal
import stat
import threading

import numpy as np
import pytest
from support import assert_same, run, weights

import nestsave
from nestsave.store import files


@pytest.mark.parametrize("call", ["pwrite", "fsync", "replace"])
def test_failing_any_call_leaves_one_whole_version(path, monkeypatch, compression, call):
    new, real = [weights(600_000, seed=n) for n in range(3)], getattr(os, call)
    for failing in itertools.count():
        nestsave.save(path, "old")
        counter = itertools.count()

        def fail(*args, counter=counter, failing=failing):
            if next(counter) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            return real(*args)

        with monkeypatch.context() as patch:
            patch.setattr(os, call, fail)
            try:
                nestsave.save(path, new, compression=compression)
                break
            except OSError as error:
                assert (error.errno, error.filename) == (errno.ENOSPC, str(path))
        assert os.listdir(path.parent) == [path.name]
        # Only the sync of the directory comes after the rename.
        assert_same(nestsave.load(path), new if (call, failing) == ("fsync", 1) else "old")
    assert failing > 0
    assert_same(nestsave.load(path), new)


def test_real_write_error_leaves_nothing_behind(path):
    nestsave.save(path, "old")
    code = """
        import nestsave, numpy, resource, sys
        resource.setrlimit(resource.RLIMIT_FSIZE, (3_000_000, 3_000_000))
        try:
            nestsave.save(sys.argv[1], numpy.ones(2_000_000))
        except OSError as error:
            print(error.errno)
    """
    assert int(run(code, path).stdout) == errno.EFBIG
    assert (os.listdir(path.parent), nestsave.load(path)) == ([path.name], "old")


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_killed_save_keeps_the_old_file(path, number):
    nestsave.save(path, "old")
    code = """
        import nestsave, numpy, os, signal, sys
        signal.signal(signal.SIGINT, signal.default_int_handler)
        def stop(done, total):
            if done == 8 << 20:
                os.kill(os.getpid(), int(sys.argv[2]))
        nestsave.save(sys.argv[1], numpy.zeros(50_000_000), progress=stop)
    """
    assert run(code, path, int(number), check=False).returncode == -number
    assert nestsave.load(path) == "old"
    assert len(os.listdir(path.parent)) == 1 + (number == signal.SIGKILL)
    nestsave.save(path, "new")
    assert os.listdir(path.parent) == [path.name]


def test_running_save_is_not_taken_for_a_leftover(path):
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


def test_arguments_in_torchs_order_are_explained():
    with pytest.raises(TypeError, match=r"save\(path, state\)"):
        nestsave.save({"a": 1}, "model.nest")
