import collections

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
import torch
from flax import nnx
from support import assert_same, run, weights

import nestsave
from nestsave import MismatchError, UnsupportedTypeError

Layer = collections.namedtuple("Layer", "weight bias")


def tree():
    l1, l2 = Layer(weights(2, 3).T, weights(2)), Layer(weights(0, 2), np.array(1, np.float32))
    return {"l1": l1, "l2": l2, "empty": [(), {}], "rate": 0.5, "names": np.array(["a"]), "none": None}


def test_axes_name_each_part_and_unravel_gives_views():
    vector, axes = nestsave.ravel(tree())
    assert dict(axes) == {
        "l1/weight": slice(0, 6),
        "l1/bias": slice(6, 8),
        "l2/weight": slice(8, 8),
        "l2/bias": slice(8, 9),
    }
    assert (axes["l1"], axes["l1", "bias"], axes.size) == (slice(0, 8), slice(6, 8), 9)
    views = axes.unravel(vector)
    assert_same(views, tree())
    vector[:] = 7
    assert (views["l1"].weight == 7).all() and views["l2"].bias == 7
    assert axes.unravel(np.zeros(9))["l1"].bias.dtype == np.float64
    with pytest.raises(KeyError, match="did you mean l1/weight"):
        axes["l1/wieght"]
    with pytest.raises(MismatchError, match=r"\(9,\), not \(8,\)"):
        axes.unravel(vector[1:])


def test_vector_and_axes_load_in_a_new_process(path):
    nestsave.save(path, nestsave.ravel(tree()))
    code = """
        import nestsave, sys
        vector, axes = nestsave.load(sys.argv[1])
        assert axes["l1/bias"] == slice(6, 8)
        nestsave.save(sys.argv[1], axes.unravel(vector))
    """
    run(code, path)
    assert_same(nestsave.load(path, like=nestsave.zeros_like(tree())), tree())


def test_mixed_dtypes_lose_nothing():
    mixed = [weights(2), np.array([2**53, -1]), np.array([True]), weights(2, dtype=ml_dtypes.bfloat16), np.array([1j])]
    tensors = [torch.ones(2, dtype=torch.bfloat16), torch.tensor(2**40)]
    for state in (mixed, mixed[2:4], tensors, [jnp.ones(1), jnp.array(2**24)]):
        vector, axes = nestsave.ravel(state)
        assert_same(axes.unravel(vector), state)
    for state in ([weights(1), np.array([2**53 + 1])], [jnp.ones(1), jnp.array(2**24 + 1)]):
        with pytest.raises(UnsupportedTypeError, match="cannot ravel 1: it reaches"):
            nestsave.ravel(state)


def test_ties_share_a_part_and_a_zero():
    shared = weights(3)
    state = {"a": shared, "b": [weights(1), weights(1)], "c": [weights(1), shared]}
    vector, axes = nestsave.ravel(state)
    assert len(vector) == 6 and axes["a"] == axes["c/1"]
    for made in (axes.unravel(vector), nestsave.zeros_like(state)):
        assert made["a"] is made["c"][1]
    with pytest.raises(MismatchError, match="not next to each other"):
        axes["c"]


def test_gradients_flow_through_unravel():
    model = torch.nn.Sequential(collections.OrderedDict(l1=torch.nn.Linear(2, 1)))
    vector, axes = nestsave.ravel(model)
    torch.func.functional_call(model, axes.unravel(vector.requires_grad_()), torch.tensor([3.0, 4.0])).backward()
    assert vector.grad[axes["l1/weight"]].tolist() == [3, 4] and axes["l1"] == slice(0, 3)

    vector, axes = nestsave.ravel({"w": nnx.Param(jnp.ones(2)), "key": jax.random.key(0), "b": jnp.ones(1)})
    gradient = jax.jit(jax.grad(lambda v: 3 * axes.unravel(v)["w"][...].sum()))(vector)
    assert gradient.tolist() == [3, 3, 0]


def test_a_registered_class_is_made_only_around_tensors(path):
    class Unit:
        def __init__(self, values):
            self.values = values / np.abs(values).max()

    nestsave.register(Unit, to_state=lambda unit: {"v": unit.values}, from_state=lambda state: Unit(state["v"]))
    nestsave.save(path, nestsave.ravel([Unit(np.array([1.0, 2.0]))]))
    vector, axes = nestsave.load(path)
    assert axes["0/v"] == slice(0, 2) and axes.unravel(vector)[0].values.tolist() == [0.5, 1]


def test_zeros_like_keeps_everything_else():
    state = tree() | {"t": torch.nn.Parameter(torch.ones(2)), "j": jnp.ones(2), "f": np.tanh}
    zeros = nestsave.zeros_like(state)
    layers = {
        "l1": Layer(np.zeros((3, 2), np.float32), np.zeros(2, np.float32)),
        "l2": Layer(weights(0, 2), np.zeros((), np.float32)),
    }
    assert_same(zeros, state | layers | {"t": torch.zeros(2), "j": jnp.zeros(2)})
    assert zeros["empty"] is not state["empty"] and state["l1"].bias.any()


def test_no_tensors_and_great_depth():
    vector, axes = nestsave.ravel({"a": [], "b": 1})
    assert axes.unravel(vector) == {"a": [], "b": 1}
    deep = np.ones(2)
    for _ in range(20_000):
        deep = [deep]
    vector, axes = nestsave.ravel(deep)
    assert_same(axes.unravel(vector * 0), nestsave.zeros_like(deep))


def test_what_would_be_left_out_is_refused():
    class Hidden:
        def __init__(self):
            self.w = weights(2)

    loop = []
    loop.append(loop)
    for tool in (nestsave.ravel, nestsave.zeros_like):
        for state, message in (([Hidden()], "does not know"), (loop, "contains itself")):
            with pytest.raises(UnsupportedTypeError, match=message):
                tool(state)
    with pytest.raises(UnsupportedTypeError, match="it is abstract"):
        nestsave.ravel([jax.ShapeDtypeStruct((1,), jnp.float32)])
    with pytest.raises(UnsupportedTypeError, match="torch tensor among numpy"):
        nestsave.ravel([weights(1), torch.ones(1)])
