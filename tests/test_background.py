import threading

import numpy as np
import pytest
import torch
from support import assert_same, run, weights

import nestsave


def make_state():
    tied = weights(100_000)
    return {
        "w": tied,
        "tie": tied,
        "t": torch.ones(300, 300).T,
        "small": weights(3),
        "log": [1],
        "b": bytearray(1 << 20),
    }


def test_the_file_holds_the_state_as_it_was_at_the_call(path, tmp_path, compression):
    state, go = make_state(), threading.Event()
    future = nestsave.save_async(path, state, compression=compression, progress=lambda *_: go.wait())
    state["w"][:] = state["t"][:] = state["small"][:] = state["b"][0] = 7
    state["log"].append(2)
    assert not future.done()
    go.set()
    assert future.result() is None
    nestsave.save(tmp_path / "plain", make_state(), compression=compression)
    assert path.read_bytes() == (tmp_path / "plain").read_bytes()


@pytest.mark.parametrize("second", [nestsave.save, nestsave.save_async])
def test_a_later_save_waits_and_lands_later(path, second):
    go = threading.Event()
    first = nestsave.save_async(path, weights(100_000), progress=lambda *_: go.wait())
    threading.Timer(0.1, go.set).start()
    future = second(path, weights(100_000, seed=1))
    assert first.done()
    if future:
        future.result()
    assert_same(nestsave.load(path), weights(100_000, seed=1))


def test_unsupported_value_fails_at_the_call(path):
    with pytest.raises(nestsave.UnsupportedTypeError, match="cannot save a"):
        nestsave.save_async(path, {"a": object()})


def test_a_failure_is_raised_once_by_the_future(path, tmp_path):
    with pytest.raises(FileNotFoundError):
        nestsave.save_async(tmp_path / "no/folder", 1).result()
    nestsave.save(path, 1)


@pytest.mark.parametrize("second", [nestsave.save, nestsave.save_async])
def test_an_unseen_failure_is_raised_by_the_next_save_which_still_lands(path, tmp_path, second):
    nestsave.save_async(tmp_path / "no/folder", 1)
    with pytest.raises(FileNotFoundError, match="earlier save"):
        second(path, 2)
    nestsave.save(tmp_path / "third", 3)
    assert nestsave.load(path) == 2


def test_exit_waits_and_a_change_of_directory_does_not_matter(path):
    code = """
        import nestsave, numpy, os, sys, time
        os.chdir(os.path.dirname(sys.argv[1]))
        nestsave.save_async("state.nest", numpy.ones(1 << 20), progress=lambda *_: time.sleep(0.05))
        os.chdir("/")
    """
    run(code, path)
    assert_same(nestsave.load(path), np.ones(1 << 20))


def test_an_unseen_failure_fails_the_process_after_its_files_are_flushed(tmp_path):
    code = "import nestsave, sys; log = open(sys.argv[1], 'w'); log.write('kept'); nestsave.save_async(sys.argv[2], 1)"
    result = run(code, tmp_path / "log", tmp_path / "no/folder", check=False)
    assert (result.returncode, (tmp_path / "log").read_text()) == (1, "kept")
    assert "FileNotFoundError" in result.stderr


def test_a_forked_child_does_not_wait_for_its_parents_save(path, tmp_path):
    code = """
        import nestsave, numpy, os, sys, threading
        go = threading.Event()
        nestsave.save_async(sys.argv[1], numpy.ones(1 << 20), progress=lambda *_: go.wait())
        if not (child := os.fork()):
            nestsave.save(sys.argv[2], "child")
            os._exit(0)
        os.waitpid(child, 0)
        go.set()
    """
    run(code, path, tmp_path / "child")
    assert_same([nestsave.load(path), nestsave.load(tmp_path / "child")], [np.ones(1 << 20), "child"])


@pytest.mark.parametrize("method", ["fork", "forkserver", "spawn"])
def test_a_worker_with_an_unseen_failure_reports_it_and_fails(path, tmp_path, method):
    code = """
        import multiprocessing, nestsave, sys
        for path in sys.argv[2:]:
            worker = multiprocessing.get_context(sys.argv[1]).Process(target=nestsave.save_async, args=(path, 1))
            worker.start()
            worker.join()
            print(worker.exitcode)
    """
    result = run(code, method, tmp_path / "no/folder", path)
    assert result.stdout.split() == ["1", "0"]
    assert result.stderr.count("a save in the background failed") == 1 and "FileNotFoundError" in result.stderr
