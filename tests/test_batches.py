"""Small tensors that are read, measured or merged together must give what each gives alone."""

import random

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import nestsave
from nestsave.measuring import numerics
from nestsave.measuring.diffing import diff
from nestsave.measuring.stats import measure
from nestsave.opening import opened
from nestsave.progress import Meter
from nestsave.sharding import union
from nestsave.tensors import source
from nestsave.tree import reshaping, select

DTYPES = [np.float32, np.float64, np.float16, ml_dtypes.bfloat16, np.complex64, np.int64, np.uint64, np.bool_]


def small_tensors(seed, changes=0.0):
    chance, numbers, state = random.Random(seed), np.random.default_rng(seed), {}
    for at in range(300):
        values = numbers.random(chance.choice([(), (0,), (3,), (2, 3), (6,), (700,)])) * chance.choice([0, 9, 2**62])
        dtype, odd = chance.choice(DTYPES), chance.choice([np.nan, np.inf, 1e308, *[0] * 6])
        is_changed = chance.random() < changes
        with np.errstate(all="ignore"):
            values = np.array(values + is_changed)
            values.reshape(-1)[:2] = odd if odd and np.dtype(dtype).kind not in "iub" else values.reshape(-1)[:2]
            state[f"layer.{at}"] = values.astype(dtype)
    return state


@pytest.mark.parametrize("seed", range(5))
def test_statistics_and_differences_of_a_batch_are_those_of_each_tensor(path, monkeypatch, seed):
    nestsave.save(path, small_tensors(seed), chunk_bytes=8192)
    nestsave.save(other := path.with_name("other"), small_tensors(seed, 0.05), chunk_bytes=8192)

    def results():
        with opened(path) as old, opened(other) as new:
            return sorted(measure(old, list(range(300)), Meter()).items()), diff(old, old.tree, new, new.tree, Meter())

    together = results()
    monkeypatch.setattr(numerics, "_SMALL", 0)
    assert repr(together) == repr(results())


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("name", ["state.nest", "state.safetensors"])
def test_neighbours_are_read_as_each_is_alone(path, seed, name):
    nestsave.save(path, small_tensors(seed), chunk_bytes=8192)
    nestsave.convert(path, copy := path.with_name(f"copy-{name}"))
    with opened(copy) as found:
        chosen = list(map(found.source, random.Random(seed).choices(range(300), k=400)))
        source.fill_all(chosen, out := np.empty(sum(tensor.nbytes for tensor in chosen), np.uint8))
        assert out.tobytes() == b"".join(source.whole(tensor).tobytes() for tensor in chosen)
    nestsave.convert(copy, back := path.with_name("back.nest"))
    assert_same(nestsave.load(back), small_tensors(seed))


@pytest.mark.parametrize("seed", range(3))
def test_copying_an_undisputed_subtree_equals_merging_it(tmp_path, monkeypatch, seed):
    tensors = list(small_tensors(seed).values())
    state = {"layers": [{"w": w, "shape": (1, at)} for at, w in enumerate(tensors)], "tied": tuple(tensors[::50])}
    nestsave.save_sharded(tmp_path / "copied", state)
    monkeypatch.setattr(union, "_is_undisputed", lambda *_: False)
    nestsave.save_sharded(tmp_path / "merged", state)
    copied, merged = nestsave.load(tmp_path / "copied"), nestsave.load(tmp_path / "merged")
    assert_same(copied, merged)
    assert copied["tied"][1] is copied["layers"][50]["w"]


def random_dicts(chance, depth):
    return {key: random_dicts(chance, depth - 1) if depth and chance.random() < 0.7 else 1 for key in ("a", "b", "ab")}


@pytest.mark.parametrize("seed", range(20))
def test_what_is_remembered_of_earlier_paths_changes_no_result(path, monkeypatch, seed):
    chance, copy = random.Random(seed), path.with_name("copy.nest")
    nestsave.save(path, random_dicts(chance, 4))
    rename = chance.choice([{"b$": "c"}, {"^a": "x/y/a"}, {"a/": ""}, {"ab": "a"}, {"b": "b/b"}])

    def result():
        try:
            nestsave.convert(path, copy, select=["**/a*", "b", "!*/*b/**/a"], rename=rename, durable=False)
        except nestsave.MismatchError as error:
            return str(error)
        return copy.read_bytes()

    quick = result()
    monkeypatch.setattr(reshaping, "_known_start", lambda *_: 0)
    monkeypatch.setattr(select, "_STATES", 0)
    assert quick == result()
