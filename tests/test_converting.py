import collections
import dataclasses
import os

import numpy as np
import pytest
from support import assert_same, blocks, flip, run, weights

import nestsave

W = weights(2, 3)
EXTENSIONS = ["nest", "safetensors", "safetensors.index.json", "pt", "npz", "h5"]


@pytest.fixture
def converted(path, tmp_path):
    def save_convert_and_load(state, **options):
        nestsave.save(path, state, durable=False)
        nestsave.convert(path, tmp_path / "out.nest", durable=False, **options)
        return nestsave.load(tmp_path / "out.nest")

    return save_convert_and_load


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    size: int


def test_recompressing_in_place_gives_what_save_would(path, tmp_path):
    state = {"layer": Layer(weights(500, 600), 1), "small": [weights(3, seed=n) for n in range(300)], "s": "x" * 2**20}
    state["tie"] = state["layer"].weight
    nestsave.save(path, state, metadata={"a": 1, "b": 1})
    nestsave.save(tmp_path / "direct", state, metadata={"a": 1, "b": 2}, compression="zstd")
    reports = []
    nestsave.convert(path, path, compression="zstd", metadata={"b": 2}, progress=lambda *done: reports.append(done))
    assert path.read_bytes() == (tmp_path / "direct").read_bytes()
    assert reports[-1][0] == reports[-1][1] > 2**21


def test_an_incremental_step_becomes_one_file(path, tmp_path):
    state = {"frozen": weights(600, 600), "head": weights(3)}
    history = nestsave.History(tmp_path / "run", incremental=True)
    history.save(1, state)
    history.save(2, state | {"head": W})
    nestsave.convert(history.path(2), path)
    (tmp_path / "run").rename(tmp_path / "gone")
    assert {block.file for block in blocks(path)} == {0}
    assert_same(nestsave.load(path), state | {"head": W})


def test_nest_splits_keys_at_every_level_and_loses_none(converted):
    state = [{"a.b.c": 1, "x": 2, "a.d": 3, "x.y": 4, "..": 5, 1.5: 6, "m": {"p.0": 7}, "m.q": 8}]
    expected = {"a": {"b": {"c": 1}, "d": 3}, "x": 2, "x.y": 4, "..": 5, 1.5: 6, "m": {"p": {"0": 7}}, "m.q": 8}
    assert_same(converted(state, nest=True), [expected])


def test_nest_at_select_and_rename_apply_in_order(converted):
    state = {"model.fc.w": W, "model.fc.b": 1, "model.other": 2, "rest": 3}
    assert_same(converted(state, nest=True, at="model", select="fc/w", rename={"^fc/": "a/b/"}), {"a": {"b": {"w": W}}})


def test_tensors_only_shifts_no_position(converted):
    state = {"a": [{"x": 1}, Layer(W, 1)], "b": {"c": "x" * 2**20}}
    assert_same(converted(state, tensors_only=True), {"a": [None, Layer(W, None)]})


def test_rename_keeps_the_containers_that_it_can(converted):
    pair = nestsave.record("Pair", "w b")
    state = {
        "keep": Layer(W, 1),
        "net": (pair(W, None), pair(1, ())),
        7: collections.deque([{"w": 1}]),
        "c": Layer(W, 2),
    }
    renamed = converted(state, rename={"/w$": "/kernel", "^net": "body", "^c/size": "keep2/size"})
    pair = nestsave.record("Pair", "kernel b")
    expected = {"keep": Layer(W, 1), "body": (pair(W, None), pair(1, ())), 7: collections.deque([{"kernel": 1}])}
    assert_same(renamed, expected | {"c": {"weight": W}, "keep2": {"size": 2}})
    assert renamed["keep"].weight is renamed["body"][0].kernel


def test_rename_leaves_dotted_names_dotted(converted):
    state = {"model": {"module.fc.weight": 1, "module.fc.bias": 2}}
    assert converted(state, rename={r"module\.": ""}) == {"model": {"fc.weight": 1, "fc.bias": 2}}
    assert converted(state, rename={"^model": "net"}) == {"net": state["model"]}
    assert converted(state, at="model", rename=str.upper) == {"MODULE.FC.WEIGHT": 1, "MODULE.FC.BIAS": 2}


@pytest.mark.parametrize(
    "rename, message",
    [
        ({"^b": "c"}, "both b and c to c"),
        ({"^b": "a"}, "both a/x and b to a"),
        ({"z": ""}, "nothing"),
        ({"x": ""}, "empty"),
    ],
)
def test_a_rename_that_would_lose_something_is_refused(rename, message, converted):
    with pytest.raises(nestsave.MismatchError, match=message):
        converted({"a": {"x": 1}, "b": 2, "c": 3}, rename=rename)


def test_a_deep_tree_is_nested_and_renamed(converted):
    tree = converted({".".join("a" * 5000): 1}, nest=True, rename={"a$": "b"})
    for _ in range(4999):
        tree = tree["a"]
    assert tree == {"b": 1}


@pytest.mark.parametrize(
    "name, options, message",
    [
        ("x.jld2", {}, r"use \.nest, "),
        ("x.npz", {"compression": "zstd"}, "only for"),
        ("x.nest", {"shard_bytes": 1}, "only"),
    ],
)
def test_wrong_options_are_refused_before_any_work(name, options, message):
    with pytest.raises(ValueError, match=message):
        nestsave.convert("absent", name, **options)


@pytest.mark.parametrize("extension", EXTENSIONS)
def test_damage_in_the_source_keeps_the_old_destination(extension, path, tmp_path):
    nestsave.save(path, {"a": W, "b": weights(600, 600)})
    flip(path, blocks(path)[-1].offset)
    (out := tmp_path / f"out.{extension}").write_bytes(b"old")
    with pytest.raises(nestsave.CorruptFileError, match=r"state\.nest: damaged data .* in b\."):
        nestsave.convert(path, out)
    assert (out.read_bytes(), len(os.listdir(tmp_path))) == (b"old", 2)
    assert nestsave.convert(path, out, select="a").totals.parameters == 6


def test_a_full_disk_names_the_destination_and_leaves_nothing(path, tmp_path):
    nestsave.save(path, {"w": weights(600, 600)})
    code = """
        import resource, signal, sys, nestsave
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        for limit in (100_000, 1_440_050):
            resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
            for extension in sys.argv[2:]:
                try:
                    nestsave.convert(sys.argv[1], f"{sys.argv[1]}.{extension}")
                except OSError as error:
                    print(error.filename.removeprefix(sys.argv[1])[1:], error.strerror)
    """
    lines = run(code, path, *EXTENSIONS, env={"PYTHONDONTWRITEBYTECODE": "1"}).stdout.splitlines()
    assert lines == [f"{extension} File too large" for extension in EXTENSIONS] * 2
    assert os.listdir(tmp_path) == [path.name]


def test_a_large_tensor_streams_through_every_format(tmp_path):
    nestsave.save(tmp_path / "0.nest", {"w": np.broadcast_to(weights(8192), (8192, 8192))}, durable=False)
    code = """
        import os, sys, tracemalloc, nestsave, h5py
        os.chdir(sys.argv[1])
        tracemalloc.start()
        names = ["0.nest", "1.safetensors", "2.npz", "3.h5", "4.nest"]
        for source, destination in zip(names, names[1:]):
            nestsave.convert(source, destination, durable=False, threads=4)
            os.unlink(source)
        print(tracemalloc.get_traced_memory()[1])
    """
    assert int(run(code, tmp_path).stdout) < 100 << 20
    with nestsave.open(tmp_path / "4.nest") as file:
        assert_same(file["w"][-1], weights(8192))
