import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import torch
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from support import assert_same, weights

import nestsave
from nestsave import MismatchError, UnsupportedTypeError


def test_shardings_and_devices_come_from_the_template(path):
    nestsave.save(path, [weights(8, 2)] * 4)
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec("x"))
    zeros = jnp.zeros((8, 2))
    abstract = jax.ShapeDtypeStruct((8, 2), jnp.float32, sharding=sharding)
    loaded = nestsave.load(
        path, like=[jax.device_put(zeros, sharding), abstract, jax.device_put(zeros, jax.devices()[2]), zeros]
    )
    assert_same(loaded, [jnp.asarray(weights(8, 2))] * 4)
    assert loaded[0].sharding == loaded[1].sharding == sharding
    assert loaded[2].devices() == {jax.devices()[2]} and not loaded[3].committed


def test_sharded_keys_and_abstract_leaves_on_a_chosen_device(path):
    keys = jax.random.split(jax.random.key(0), 4)
    nestsave.save(path, [keys, jnp.asarray(1.0), jnp.ones(2)])
    mesh = Mesh(np.array(jax.devices()), ("x",))
    template = [jax.device_put(keys, NamedSharding(mesh, PartitionSpec("x")))]
    template += [jax.device_put(0.0, NamedSharding(mesh, PartitionSpec())), jax.ShapeDtypeStruct((2,), jnp.float32)]
    loaded = nestsave.load(path, like=template, device="cpu:1")
    assert (loaded[0] == keys).all() and loaded[1].weak_type and loaded[2].devices() == {jax.devices()[1]}
    assert all(new.sharding.is_equivalent_to(old.sharding, old.ndim) for new, old in zip(loaded, template[:2]))


def test_an_abstract_train_state_with_keys(path):
    def start(seed):
        params = nn.Dense(2, param_dtype=jnp.bfloat16).init(jax.random.key(seed), jnp.ones(3))
        return TrainState.create(apply_fn=len, params=FrozenDict(params), tx=tx), jax.random.key(seed, impl="rbg")

    tx = optax.adam(0.1)
    nestsave.save(path, saved := start(0))
    state, key = nestsave.load(path, like=jax.eval_shape(start, 1))
    assert state.tx is tx and state.apply_fn is len and state.step == 0 and key == saved[1]
    assert_same(jax.tree.leaves(state.params), jax.tree.leaves(saved[0].params))
    assert jax.tree.structure(state) == jax.tree.structure(saved[0])
    assert not nestsave.compare(path, start(1)).static
    report = nestsave.compare(path, (saved[0], jax.random.key(0, impl="unsafe_rbg")))
    assert report.mismatched["1"][:3] == ("dtype", "key:rbg", "key:unsafe_rbg")


def test_one_array_used_twice_is_no_tie(path):
    nestsave.save(path, {"params": jnp.ones(2), "average": jnp.zeros(2)})
    template = dict.fromkeys(("params", "average"), jnp.ones(2))
    assert_same(nestsave.load(path, like=template), {"params": jnp.ones(2), "average": jnp.zeros(2)})


def test_64_bits_are_not_narrowed_in_silence(path):
    nestsave.save(path, [np.ones(2)])
    with pytest.raises(MismatchError, match="file float64, target float32"):
        nestsave.load(path, like=[jnp.zeros(2)])


def test_load_into_refuses_jax_arrays(path):
    nestsave.save(path, {"w": jnp.ones(2)})
    with pytest.raises(UnsupportedTypeError, match=r"cannot set w in place: JAX arrays.*like="):
        nestsave.load_into(path, {"w": jnp.zeros(2)})


class Tied(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.a, self.b, self.drop = (
            nnx.Linear(2, 2, rngs=rngs),
            nnx.Linear(2, 2, rngs=rngs),
            nnx.Dropout(0.5, rngs=rngs),
        )
        self.b.kernel = self.a.kernel

    def __call__(self, x):
        return self.drop(self.b(self.a(x)))


def test_nnx_modules_keep_shared_variables(path):
    nestsave.save(path, source := Tied(0))
    template, target, through_state = Tied(1), Tied(2), Tied(3)
    nestsave.load_into(path, target)
    nestsave.load_into(path, state := nnx.state(through_state))
    nnx.update(through_state, state)
    loaded = [nestsave.load(path, like=each) for each in (template, nnx.eval_shape(lambda: Tied(1)))]
    expected = source(jnp.ones((9, 2)))
    for model in (target, through_state, *loaded):
        assert model.a.kernel is model.b.kernel
        assert_same(model(jnp.ones((9, 2))), expected)
    assert_same(template(jnp.ones((9, 2))), Tied(1)(jnp.ones((9, 2))))


def test_boxes_come_from_the_template(path):
    nestsave.save(path, {"a": weights(2), "b": nnx.Param(jnp.ones(2), tag=1)})
    loaded = nestsave.load(path, like={"a": nn.Partitioned(jnp.zeros(2), ("x",)), "b": np.zeros(2, np.float32)})
    assert_same([loaded["a"].value, loaded["a"].names, loaded["b"]], [jnp.asarray(weights(2)), ("x",), np.ones(2, "f")])


def test_a_static_field_that_differs_is_listed_and_kept(path):
    key = jax.random.key(0)
    nestsave.save(path, eqx.nn.Conv1d(1, 1, 3, stride=2, key=key))
    template = eqx.nn.Conv1d(1, 1, 3, key=key)
    report = nestsave.compare(path, template)
    assert report.ok and {path: each[1:3] for path, each in report.static.items()} == {"stride": ("(2,)", "(1,)")}
    assert nestsave.load(path, like=template).stride == (1,)


def norms(*names):
    fields = {"__annotations__": dict.fromkeys(names, eqx.nn.BatchNorm)}
    cls = type(eqx.Module)("Norms", (eqx.Module,), fields)
    return eqx.nn.make_with_state(cls)(*(eqx.nn.BatchNorm(2, "batch", mode="batch") for _ in names))


def test_equinox_state_follows_its_layer_when_layers_swap(path):
    model, state = norms("a", "b")
    nestsave.save(path, (model, state.set(model.a.batch_counter, jnp.array(5))))
    model, state = nestsave.load(path, like=norms("b", "a"))
    assert (state.get(model.a.batch_counter), state.get(model.b.batch_counter)) == (5, 0)


def test_equinox_state_keyed_by_position_is_a_mismatch_when_layers_swap(path):
    def numbered(*names):
        model = {name: eqx.nn.StateIndex(jnp.zeros(1)) for name in names}
        for number, index in enumerate(model.values()):
            object.__setattr__(index, "marker", number)  # as older versions of Equinox do
        return model, eqx.nn.State(model)

    nestsave.save(path, numbered("a", "b"))
    assert nestsave.compare(path, numbered("a", "b")).ok
    assert list(nestsave.compare(path, numbered("b", "a")).mismatched) == ["0/b/marker", "0/a/marker"]


def test_a_custom_node_is_made_by_its_own_unflatten(path):
    class Node:
        def __init__(self, w, label):
            self._hidden, self.label = w, label

    key = jax.tree_util.DictKey("w")
    jax.tree_util.register_pytree_with_keys(Node, lambda x: ([(key, x._hidden)], x.label), lambda a, c: Node(*c, a))
    nestsave.save(path, Node({"x": jnp.ones(2)}, "saved"))
    loaded = nestsave.load(path, like=Node({"x": jnp.zeros(2)}, "template"))
    assert_same([loaded._hidden, loaded.label], [{"x": jnp.ones(2)}, "template"])


def test_torch_weights_port_to_equinox(path):
    source = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(), torch.nn.Linear(4, 2, bias=False))
    nestsave.save(path, source)
    template = eqx.nn.MLP(3, 2, 4, 1, use_final_bias=False, key=jax.random.key(0))
    model = nestsave.load(path, like=template, rename={"^": "layers/"}, renumber=True)
    np.testing.assert_allclose(model(jnp.arange(3.0)), source(torch.arange(3.0)).detach(), atol=1e-6)
