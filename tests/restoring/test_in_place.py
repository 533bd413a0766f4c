import collections
import dataclasses
import random

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, blocks, flip, weights

import nestsave
from nestsave import CorruptFileError, MismatchError, UnsupportedTypeError


def test_values_go_into_the_same_memory_at_any_strides(path, compression):
    state = {"a": weights(600, 700), "b": weights(5, 3), "c": weights(4), "empty": weights(0, 3)}
    nestsave.save(path, state, compression=compression)
    memory = np.zeros(8, np.float32)
    arrays = [np.zeros((700, 600), np.float32).T, np.zeros((5, 3), np.float32), memory[::-2], weights(0, 3)]
    report = nestsave.load_into(path, dict(zip(state, arrays)))
    assert_same(arrays, list(state.values()))
    assert not memory[::2].any() and report.loaded == list(state)


def test_other_values_are_set_in_their_containers(path):
    @dataclasses.dataclass
    class Run:
        step: int
        betas: tuple
        seen: list

    nestsave.save(path, {"run": Run(5, (0.9, (1, 2)), [1]), "fixed": (weights(1), "same")})
    run = Run(0, (0.0, (0, 0)), seen := [0])
    nestsave.load_into(path, {"run": run, "fixed": (np.zeros(1, np.float32), "same")})
    assert run == Run(5, (0.9, (1, 2)), [1]) and run.seen is seen


@dataclasses.dataclass(frozen=True)
class Frozen:
    w: np.ndarray
    step: int


@pytest.mark.parametrize(
    ("second", "reason"),
    [
        (Frozen(np.zeros(2), 0), "b/step in place: Frozen is immutable"),
        (collections.namedtuple("Pair", "w step")(np.zeros(2), 0), "b/step in place: Pair is immutable"),
        ({"w": np.broadcast_to(0.0, 2), "step": 0}, "b/w in place: the array is read-only"),
    ],
)
def test_a_value_that_cannot_be_set_points_to_like(path, second, reason):
    nestsave.save(path, {"a": np.ones(2), "b": {"w": np.ones(2), "step": 1}})
    target = {"a": np.zeros(2), "b": second}
    with pytest.raises(UnsupportedTypeError, match=rf"state\.nest: cannot set {reason}.*like="):
        nestsave.load_into(path, target)
    assert not target["a"].any()


def test_a_root_value_cannot_be_set(path):
    nestsave.save(path, 1)
    with pytest.raises(UnsupportedTypeError, match="the target in place: int is immutable"):
        nestsave.load_into(path, 0)


@pytest.mark.parametrize("count", [4, 300_000])
@pytest.mark.parametrize("padding", [0, 300])
def test_ties_take_equal_values_and_refuse_different_ones(path, count, padding):
    pooled = [np.zeros(1) for _ in range(padding)]
    tied = np.zeros(count, np.float32)
    target = {"a": tied, "b": tied[:], "pooled": pooled}
    nestsave.save(path, {"a": weights(count), "b": weights(count, seed=1), "pooled": pooled})
    with pytest.raises(MismatchError, match=r"tie +b +file differs from a"):
        nestsave.load_into(path, target)
    assert not tied.any()
    for saved in ({"a": weights(count), "b": weights(count)}, {"b": weights(count)}):
        tied[:] = 0
        nestsave.save(path, saved | {"pooled": pooled})
        assert {"a", "b"} <= set(nestsave.load_into(path, target).loaded)
        assert_same(tied, weights(count))


def test_an_object_held_twice_takes_only_one_value(path):
    nestsave.save(path, [{"n": 1}, {"n": 2}, random.Random(1), random.Random(2)])
    target = [{"n": 0}] * 2 + [random.Random(0)] * 2
    with pytest.raises(MismatchError) as caught:
        nestsave.load_into(path, target)
    assert list(caught.value.report.mismatched) == ["1/n", "3"] and target[0] == {"n": 0}
    assert nestsave.load(path, like=target)[:2] == [{"n": 1}, {"n": 2}]


def test_overlapping_views_must_agree(path):
    matrix = np.zeros((2, 3), np.float32)
    nestsave.save(path, [weights(2, 3), weights(3, 2, seed=1)])
    with pytest.raises(MismatchError, match="tied to a different value"):
        nestsave.load_into(path, [matrix, matrix.T])
    assert not matrix.any()
    nestsave.save(path, [weights(2, 3), weights(2, 3).T])
    nestsave.load_into(path, [matrix, matrix.T])
    assert_same(matrix, weights(2, 3))


class Tracker:
    def __init__(self):
        self.total, self.history, self.best, self.calls = np.zeros(2), [], None, 0

    def state_dict(self):
        return {"total": self.total.copy(), "history": self.history, "best": self.best}

    def load_state_dict(self, state):
        self.total, self.history, self.best = state["total"], state["history"], state["best"]
        self.calls += 1


def test_a_fresh_object_takes_state_that_has_grown(path):
    tracker = Tracker()
    tracker.total, tracker.history, tracker.best = np.ones(2), [0.5, 0.25], collections.Counter(w=weights(3))
    nestsave.save(path, [tracker])
    fresh = Tracker()
    (copy,) = nestsave.load(path, like=[fresh])
    assert (fresh.calls, fresh.history) == (0, [])
    nestsave.load_into(path, [fresh])
    for restored in (fresh, copy):
        assert_same(restored.state_dict(), tracker.state_dict())
        assert restored.calls == 1


def test_an_object_without_load_state_dict_is_refused(path):
    class Exporter:
        def state_dict(self):
            return {"w": np.zeros(1)}

    nestsave.save(path, [Exporter()])
    with pytest.raises(UnsupportedTypeError, match="Exporter has state_dict"):
        nestsave.load_into(path, [Exporter()])


def test_generators_and_random_modules_go_on_where_they_were(path):
    generators = (random, np.random, random.Random(), np.random.default_rng(), np.random.RandomState())
    nestsave.save(path, generators)

    def draw():
        return [each.random() for each in generators], generators[3].spawn(1)[0].random()

    expected = draw()
    nestsave.load_into(path, generators)
    assert draw() == expected
    report = nestsave.compare(path, (*generators[:3], np.random.Generator(np.random.Philox()), random))
    assert list(report.mismatched) == ["3", "4"]


def test_damage_says_that_the_target_is_partly_written(path):
    tracker = Tracker()
    nestsave.save(path, {"big": weights(600_000), "step": 1, "tracker": tracker})
    flip(path, max(blocks(path), key=lambda block: block.length).offset)
    target = {"big": np.zeros(600_000, np.float32), "step": 0, "tracker": tracker}
    assert nestsave.compare(path, target).ok
    with pytest.raises(CorruptFileError, match=r"state\.nest: damaged data .* in big\..*partly written") as caught:
        nestsave.load_into(path, target)
    assert (caught.value.paths, target["step"], tracker.calls) == (["big"], 0, 0)
    with pytest.raises(CorruptFileError, match="Nothing was changed"):
        nestsave.load_into(path, target | {"big": np.zeros(600_000, np.float16)}, cast=True)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([0.1, np.inf, np.nan, -65504]), np.float16),
        (np.array([0, 255]), np.uint8),
        (np.array([2.0, -3.0]), np.int8),
        (weights(1500, 1000), ml_dtypes.bfloat16),
        (weights(3, dtype=ml_dtypes.bfloat16), np.float32),
        (weights(3, dtype=ml_dtypes.bfloat16), ml_dtypes.float8_e4m3fn),
        (np.array(1.5, ">f4"), np.float32),
        (np.array(["ab"]), "U5"),
    ],
)
def test_cast_converts_and_is_still_reported(path, values, dtype):
    nestsave.save(path, {"w": values})
    target = {"w": np.zeros(values.shape, dtype)}
    with pytest.raises(MismatchError, match="1 of another dtype"):
        nestsave.load_into(path, target)
    assert_same(nestsave.load(path, like=target, cast=True), {"w": values.astype(dtype)})
    report = nestsave.load_into(path, target, cast=True)
    assert_same(target["w"], values.astype(dtype))
    assert report.mismatched["w"].kind == "dtype" and report.loaded == ["w"]


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.append(np.zeros(1_000_000), 1e5), np.float16),
        (np.array([1e3], np.float32), ml_dtypes.float8_e4m3fn),
        (np.array([1e5], ml_dtypes.bfloat16), np.float16),
        (np.array([70_000]), np.float16),
        (np.array([256]), np.uint8),
        (np.array([-1], np.int8), np.uint8),
        (np.array([2**63], np.uint64), np.int64),
        (np.array([2.0**63]), np.int64),
        (np.array([9], np.int8), ml_dtypes.int4),
        (np.array([np.nan]), np.int32),
        (np.array([0.5]), np.int32),
        (np.array([2]), np.bool_),
        (np.array([1j]), np.float64),
    ],
)
def test_a_cast_that_loses_a_value_changes_nothing(path, values, dtype):
    nestsave.save(path, {"first": np.ones(2), "w": values})
    target = {"first": np.zeros(2), "w": np.zeros(values.shape, dtype)}
    with pytest.raises(MismatchError, match=r"out of range(.|\n)*range +w +file holds"):
        nestsave.load_into(path, target, cast=True)
    assert not target["first"].any()


def test_progress_ends_at_the_total(path):
    nestsave.save(path, [weights(1000)])
    calls = []
    nestsave.load_into(path, [weights(1000)], progress=lambda *call: calls.append(call))
    assert calls[-1] == (4000, 4000)
