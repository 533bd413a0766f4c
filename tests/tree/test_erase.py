import threading

import numpy as np
import pytest
from support import assert_same, forge

import nestsave
from nestsave import limits
from nestsave.store.reader import Reader
from tools.resnet import resnet


def test_schema_follows_the_types_and_not_the_tree(again, path):
    sizes = []
    for blocks, count in (((3, 8, 36, 3), 777), ((30, 80, 360, 30), 7527)):
        state = resnet(blocks, width=1)
        assert_same(again(state), state)
        with Reader(path) as reader:
            sizes.append(len(reader.schema))
            assert len(reader.index.tensor_forms) == count
    assert sizes[0] == sizes[1] < 2000


def test_nesting_100_000_deep(again, path):
    state = np.arange(3)
    for level in range(100_000):
        state = {"k": state} if level % 2 else [state]
    assert_same(again(state), state)
    assert_same(nestsave.load(path, select="**/0"), state)
    with nestsave.open(path) as file:
        assert file[file.paths()[0]][2] == 2
        assert len(repr(file)) < 10_000


def test_a_million_leaves_and_ten_thousand_fields(again):
    wide = nestsave.record("Wide", map(str, range(10_000)))(*range(10_000))
    loaded = again([list(range(1_000_000)), wide])
    assert loaded == [list(range(1_000_000)), wide]
    assert type(loaded[1]) is type(wide)


def test_shared_containers_are_copied(again):
    shared = [1]
    loaded = again([shared, shared])
    assert loaded == [[1], [1]]
    assert loaded[0] is not loaded[1]


def test_cycle_names_its_path(path):
    state = {"a": [0]}
    state["a"].append(state)
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"a/1 .*contains itself"):
        nestsave.save(path, state)


def test_unsupported_value_is_named_before_the_target_is_touched(path):
    path.write_bytes(b"old")
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"state\.nest: cannot save a/1 .*register\(Thread"):
        nestsave.save(path, {"a": [np.ones(3), threading.Thread()]})
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"cannot save a .*key or member of type object"):
        nestsave.save(path, {"a": {object(): 1}})
    assert list(path.parent.iterdir()) == [path]
    assert path.read_bytes() == b"old"


@pytest.mark.parametrize("limit", ["DEPTH", "NODES"])
def test_writer_and_reader_share_their_limits(path, monkeypatch, limit):
    nestsave.save(path, [[[[1]]]])
    monkeypatch.setattr(limits, limit, 3)
    for action in (lambda: nestsave.save(path, [[[[1]]]]), lambda: nestsave.load(path)):
        with pytest.raises(nestsave.LimitError, match="limit of 3"):
            action()


def test_deep_key_is_refused(path):
    key = ()
    for _ in range(limits.KEY_NESTING // 2 - 1):
        key = (key,)
    nestsave.save(path, {key: 1})
    assert nestsave.load(path) == {key: 1}
    with pytest.raises(nestsave.LimitError, match="nesting of a key"):
        nestsave.save(path, {(key,): 1})


@pytest.mark.parametrize(
    "column, position, value",
    [(0, 1, 99), (0, 1, -1), (0, 1, 1.5), (1, 0, 2**40), (1, 0, 1), (1, 0, "x"), (1, 1, [1]), (1, 2, 1), (1, 3, [[0]])],
)
def test_invalid_nodes_are_refused(path, column, position, value):
    nestsave.save(path, [1, np.ones(2), {"a": 1}])
    forge(path, nodes=lambda nodes: nodes["state"][column].__setitem__(position, value))
    with pytest.raises(nestsave.CorruptFileError, match="invalid"):
        nestsave.load(path)


def test_metadata_holds_any_values_but_tensors(path):
    metadata = {"notes": "x" * 2_000_000, "loss": np.float32(0.5), 3: {"tags": ("a", None)}}
    nestsave.save(path, 1, metadata=metadata)
    with nestsave.open(path) as file:
        assert_same(file.metadata, metadata)
    with pytest.raises(nestsave.UnsupportedTypeError, match="metadata/loss is a tensor"):
        nestsave.save(path, 1, metadata={"loss": np.ones(1)})
