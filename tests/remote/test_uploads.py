import errno
import json
import os
import signal
import traceback

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import assert_same, run, weights

import nestsave
from nestsave.store import files

LARGE = {"w": np.arange(4_000_000, dtype=np.float32)}  # four parts


@pytest.fixture
def given(s3, multipart):
    nestsave.save(s3.url(), "old", **s3.given)
    return {"storage_options": s3.options | multipart}


def assert_untouched(s3, scratch):
    s3.server.before = None
    assert (nestsave.load(s3.url(), **s3.given), s3.keys()) == ("old", ["state.nest"])
    assert (s3.uploads(), os.listdir(scratch)) == ([], [])


def test_the_object_is_the_local_file_and_appears_last(s3, given, path):
    found, reports = [], []

    def look(request):
        if "uploadId" in request.args:
            found.append(s3.other.size(s3.url()))

    old, s3.server.before = s3.other.size(s3.url()), look
    nestsave.save(s3.url(), LARGE, progress=lambda *report: reports.append(report), **given)
    nestsave.save(path, LARGE)
    assert found == [old] * 5
    assert s3.other.cat_file(s3.url()) == path.read_bytes()
    assert reports == sorted(reports) and reports[-1] == (LARGE["w"].nbytes + path.stat().st_size,) * 2


@pytest.mark.parametrize("failing", range(6))
def test_a_failed_upload_leaves_the_old_object_and_nothing_else(s3, given, scratch, failing):
    writes = iter(range(100))
    s3.server.before = lambda request: request.method in ("PUT", "POST") and next(writes) == failing and 403
    with pytest.raises(PermissionError, match="Refused for") as caught:
        nestsave.save(s3.url(), LARGE, **given)
    assert caught.value.filename == s3.url()
    assert s3.options["secret"] not in "".join(traceback.format_exception(caught.value))
    assert_untouched(s3, scratch)


def test_an_interrupt_aborts_the_upload(s3, given, scratch):
    s3.server.before = lambda request: request.args.get("partNumber") == "1" and os.kill(os.getpid(), signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        nestsave.save(s3.url(), LARGE, **given)
    assert_untouched(s3, scratch)


def test_a_failing_progress_function_aborts_the_upload(s3, given, scratch):
    def progress(done, _):
        if done > LARGE["w"].nbytes:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        nestsave.save(s3.url(), LARGE, progress=progress, **given)
    assert_untouched(s3, scratch)


def test_a_full_scratch_disk_is_named(s3, given, scratch, monkeypatch):
    def write(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(files, "write", write)
    with pytest.raises(OSError, match=f"scratch file in {scratch}; set TMPDIR.*{s3.url()}"):
        nestsave.save(s3.url(), LARGE, **given)
    assert_untouched(s3, scratch)


def test_the_next_save_removes_the_scratch_file_of_a_killed_one(s3, given, scratch):
    code = """
        import os, sys, nestsave
        nestsave.save("memory://a.nest", [1], progress=lambda *_: os._exit(0))
    """
    run(code)
    assert len(os.listdir(scratch)) == 1
    nestsave.save(s3.url(), "old", **given)
    assert_untouched(s3, scratch)


def test_a_save_needs_no_right_to_read(s3):
    s3.server.before = lambda request: request.method != "PUT" and 403
    nestsave.save(s3.url(), "new", **s3.given)
    s3.server.before = None
    assert nestsave.load(s3.url(), **s3.given) == "new"


def test_a_background_save_outlives_the_program(s3):
    code = """
        import json, sys, threading, numpy, s3fs, nestsave
        from concurrent.futures import ThreadPoolExecutor

        exiting = threading.Event()
        threading._register_atexit(exiting.set)

        def progress(*_):
            exiting.wait()
            ThreadPoolExecutor().submit(int).result()  # as asyncio does, to look up the name of a host

        nestsave.save_async(sys.argv[1], numpy.arange(5), progress=progress, storage_options=json.loads(sys.argv[2]))
    """
    run(code, s3.url(), json.dumps(s3.options))
    assert_same(nestsave.load(s3.url(), **s3.given), np.arange(5))


def test_a_store_that_writes_in_place_gets_a_rename(tmp_path, monkeypatch):
    url = f"memory:/{tmp_path}/a[1].nest"
    nestsave.save(url, "old")
    put = MemoryFileSystem.put_file

    def fail_late(*arguments, **options):
        put(*arguments, **options)
        assert nestsave.load(url) == "old"
        raise ConnectionResetError(errno.ECONNRESET, "reset")

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError, match=r"reset.*memory:/"):
        patch.setattr(MemoryFileSystem, "put_file", fail_late)
        nestsave.save(url, "new")
    assert (nestsave.load(url), len(fsspec.filesystem("memory").ls(str(tmp_path)))) == ("old", 1)
    nestsave.save(url, state := weights(100_000))
    assert_same(nestsave.load(url), state)
