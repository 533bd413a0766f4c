import errno
import threading
import time

import fsspec
import numpy as np
import pytest
from fsspec.implementations.memory import MemoryFileSystem
from support import assert_same, blocks, flip, run, weights

import nestsave
from nestsave import CorruptFileError


def model(seed=0):
    return {f"layer{n}": {"w": weights(300, 1000, seed=seed + n), "b": weights(n + 1, seed=seed)} for n in range(6)}


def test_every_function_takes_a_url(s3, compression):
    state, url = model() | {"step": 7, "empty": np.empty((0, 3))}, s3.url()
    nestsave.save(url, state, compression=compression, metadata={"run": "a"}, **s3.given)
    nestsave.verify(url, **s3.given)
    assert_same(nestsave.load(url, **s3.given), state)
    assert_same(nestsave.load(url, mmap=True, at="layer2", **s3.given), state["layer2"])
    target = model(seed=9) | {"step": 0, "empty": np.empty((0, 3))}
    assert not nestsave.compare(url, target, **s3.given).missing
    assert_same(nestsave.load(url, like=target, **s3.given), state)
    nestsave.load_into(url, target, **s3.given)
    assert_same(target, state)
    with nestsave.open(url, **s3.given) as file:
        assert file.metadata == {"run": "a"}
        assert_same(file["layer3/w"][::7, 5:9], state["layer3"]["w"][::7, 5:9].copy())
    with pytest.raises(ValueError, match="closed"):
        file["layer3/w"][0]


def test_one_tensor_fetches_little_more_than_itself(s3, compression):
    nestsave.save(s3.url(), state := model(), compression=compression, **s3.given)
    with s3.requests() as seen:
        assert_same(nestsave.load(s3.url(), at="layer4/w", **s3.given), state["layer4"]["w"])
    assert len(seen) <= 5
    assert sum(request.sent for request in seen) < state["layer4"]["w"].nbytes + 100_000


@pytest.mark.parametrize("count", [0, 1, 3, 40, 700])
def test_opening_takes_at_most_four_requests(s3, compression, count):
    state = {f"t{n}": weights(1 + 400_000 // (n + 1) ** 2) for n in range(count)}
    nestsave.save(s3.url(), state, compression=compression, **s3.given)
    with s3.requests() as seen, nestsave.open(s3.url(), **s3.given) as file:
        assert len(file.paths()) == count
    assert 1 <= len(seen) <= 4


def test_small_blocks_are_merged_into_parallel_requests(s3, compression):
    nestsave.save(s3.url(), state := model(), compression=compression, chunk_bytes=8000, **s3.given)
    both = threading.Barrier(2, timeout=10)
    waiting = [both.wait, both.wait]

    def meet(request):
        start, stop = request.range.ranges[0]
        if stop - start > 1_000_000 and waiting:
            waiting.pop()()

    s3.server.before = meet
    with s3.requests() as seen:
        assert_same(nestsave.load(s3.url(), **s3.given), state)
    assert not waiting and not both.broken
    assert len(seen) <= 8


@pytest.mark.parametrize("verify", [True, False])
def test_a_load_never_mixes_two_versions(s3, path, compression, verify):
    nestsave.save(path, model(seed=50), compression=compression)
    old, outcomes = model(), []
    for moment in range(1, 20):
        nestsave.save(s3.url(), old, compression=compression, **s3.given)
        reads = iter(range(100))

        def replace(request, reads=reads, moment=moment):
            if request.method == "GET" and next(reads) == moment:
                s3.other.put_file(path, s3.url())

        s3.server.before = replace
        try:
            found = nestsave.load(s3.url(), verify=verify, threads=1, **s3.given)
        except OSError as error:
            assert (error.errno, error.filename) == (errno.ESTALE, s3.url())
            outcomes.append("refused")
        else:
            outcomes.append("old" if (found["layer0"]["w"] == old["layer0"]["w"]).all() else "new")
            assert_same(found, old if outcomes[-1] == "old" else model(seed=50))
        s3.server.before = None
        if outcomes[-1] == "old":
            break
    assert outcomes[0] == "new" and "refused" in outcomes and outcomes[-1] == "old"


@pytest.mark.parametrize("new", [model(seed=50), "small"], ids=["same size", "shorter"])
def test_an_open_file_notices_that_it_was_replaced(s3, new):
    nestsave.save(s3.url(), model(), **s3.given)
    with nestsave.open(s3.url(), **s3.given) as file:
        nestsave.save(s3.url(), new, **s3.given)
        with pytest.raises(OSError, match="replaced while it was being read"):
            file["layer5/w"][0]


def test_damage_is_named_as_it_is_locally(s3, path):
    nestsave.save(path, model())
    whole = path.read_bytes()
    flip(path, max(block.offset for block in blocks(path) if block.length > 1000))
    cases = {
        "damaged data .* in layer5/w": path.read_bytes(),
        "HDF5 structure is damaged": whole[:600] + b"?" + whole[601:],
        "truncated: it has 100,000 of": whole[:100_000],
        "truncated: it has": whole[:-1],
        "truncated inside its header": whole[:100],
        "1 stray bytes": whole + b"x",
        "empty": b"",
        "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1",
    }
    for message, data in cases.items():
        s3.other.pipe_file(s3.url(), data)
        with pytest.raises(CorruptFileError, match=f"^{s3.url()}: .*{message}"):
            nestsave.verify(s3.url(), **s3.given)


def test_a_missing_object_and_a_directory(s3):
    nestsave.save(s3.url("run/a.nest"), 1, **s3.given)
    cases = {
        s3.url("run/b.nest"): FileNotFoundError,
        "s3://no-such-bucket/a.nest": FileNotFoundError,
        s3.url("run"): IsADirectoryError,
        s3.url(""): IsADirectoryError,
    }
    for url, kind in cases.items():
        for action in (nestsave.load, lambda url, **given: nestsave.save(url, 1, **given)):
            if action is nestsave.load or "b.nest" not in url:
                with pytest.raises(kind) as caught:
                    action(url, **s3.given)
                assert caught.value.filename == url
    assert s3.keys() == ["run/a.nest"]
    assert not s3.other.exists("no-such-bucket")


def test_a_store_with_one_connection_gets_one_request_at_a_time(tmp_path):
    class OneConnection(MemoryFileSystem):
        protocol, busy = "single", threading.Lock()

        def cat_file(self, *arguments, **options):
            assert self.busy.acquire(blocking=False)
            time.sleep(0.01)  # lets another thread in
            self.busy.release()
            return super().cat_file(*arguments, **options)

    fsspec.register_implementation("single", OneConnection, clobber=True)
    nestsave.save(url := f"single:/{tmp_path}/a.nest", state := model())
    assert_same(nestsave.load(url), state)


def test_a_web_server(web, path):
    nestsave.save(path, state := model())
    url = f"{web}/{path.name}?token=right-token"
    assert_same(nestsave.load(url), state)
    nestsave.verify(url)
    with pytest.raises(FileNotFoundError):
        nestsave.load(f"{web}/other.nest?token=right-token")
    with pytest.raises(PermissionError) as caught:
        nestsave.load(url.replace("right", "wrong"))
    assert "wrong-token" not in str(caught.value)


def test_a_local_path_does_not_import_fsspec(path):
    code = """
        import sys, nestsave
        nestsave.save("file://" + sys.argv[1], [1], storage_options={"unused": 1})
        assert nestsave.load(sys.argv[1]) == [1] and "fsspec" not in sys.modules
        sys.modules["fsspec"] = None
        nestsave.load("memory://a.nest")
    """
    assert (
        "memory://a.nest: a URL needs fsspec; run pip install 'nestsave[fsspec]'" in run(code, path, check=False).stderr
    )
