import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from flax.core import FrozenDict
from flax.training.train_state import TrainState
from support import assert_same, blocks, run

import nestsave


@pytest.mark.parametrize(
    "name", ["bool", "int4", "uint8", "int32", "float8_e4m3fn", "bfloat16", "float32", "complex64"]
)
def test_dtype(again, compression, name):
    dtype = getattr(jnp, name)
    state = [jnp.arange(3000).astype(dtype), jnp.ones((), dtype), jnp.ones((0, 2), dtype), dtype]
    assert_same(again(state, compression=compression), state)


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_typed_keys(again, impl):
    keys = jax.random.split(jax.random.key(1, impl=impl), 3)
    loaded = again(keys)
    assert loaded.dtype == keys.dtype
    assert jax.random.normal(loaded[2]) == jax.random.normal(keys[2])


def test_weak_types(again):
    loaded = again([jnp.asarray(1.0), jnp.full(3, 2), jnp.float32(1)])
    assert [array.weak_type for array in loaded] == [True, True, False]


@pytest.mark.parametrize("length", [3, 2_000_000])
def test_tied_arrays_are_stored_once_and_can_be_donated(again, path, length):
    array = jnp.zeros(length)
    loaded = again([array, array])
    assert sum(block.length for block in blocks(path)) == array.nbytes
    assert loaded[0].unsafe_buffer_pointer() != loaded[1].unsafe_buffer_pointer()
    first, second = jax.jit(lambda a, b: (a + 1, b + 2), donate_argnums=(0, 1))(*loaded)
    assert (first[-1], second[-1]) == (1, 2)


def test_an_array_on_several_devices_loads_on_one(path):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")).reshape(2, 2), ("x", "y"))
    values = np.arange(48, dtype=np.float32).reshape(6, 8)
    specs = (jax.P("x", "y"), jax.P(None, "x"), jax.P())
    nestsave.save(path, [jax.device_put(values, jax.NamedSharding(mesh, spec)) for spec in specs], chunk_bytes=20)
    code = "import nestsave, sys; print([(a.ravel().tolist(), len(a.devices())) for a in nestsave.load(sys.argv[1])])"
    assert run(code, path, env={"XLA_FLAGS": ""}).stdout.strip() == str([(values.ravel().tolist(), 1)] * 3)


def test_64_bit_values_are_never_narrowed(again):
    with pytest.warns(UserWarning, match="jax cannot hold int64.*jax_enable_x64.*: big$"):
        loaded = again({"big": np.array([2**40]), "w": np.ones(2, np.float32)}, to="jax")
    assert_same(loaded, {"big": np.array([2**40]), "w": jnp.ones(2)})
    with jax.enable_x64():
        assert_same(again(np.array([2**40]), to="jax"), jnp.array([2**40]))


def test_arrays_without_values_are_refused(path):
    with pytest.raises(nestsave.UnsupportedTypeError, match="tracer"):
        jax.jit(lambda x: nestsave.save(path, x))(1.0)
    array = jnp.ones(2)
    array.delete()
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"save w .*donated"):
        nestsave.save(path, {"w": array})


def test_train_state(again):
    model = nn.Dense(3, kernel_init=nn.with_partitioning(nn.initializers.normal(), ("x", None)))
    params = FrozenDict(model.init(jax.random.key(0), jnp.ones(2)))
    tx = optax.chain(optax.clip(1.0), optax.adamw(optax.cosine_decay_schedule(jnp.array(0.1), 10)))
    state = TrainState.create(apply_fn=model.apply, params=params, tx=tx).apply_gradients(grads=params)
    loaded = again(state)
    with pytest.raises(nestsave.UnsupportedTypeError, match="only a name"):
        loaded.apply_gradients(grads=params)
    loaded = loaded.replace(apply_fn=model.apply, tx=tx)
    assert jax.tree.structure(loaded) == jax.tree.structure(state)
    assert_same(*(jax.tree.leaves(each.apply_gradients(grads=params)) for each in (loaded, state)))


def test_boxes_add_no_step(path):
    nestsave.save(path, {"a": nn.Partitioned(jnp.ones(2), ("x",)), "b": FrozenDict(c=nnx.Param(jnp.ones(2), tag=1))})
    with nestsave.open(path) as file:
        assert file.paths() == ["a", "b/c"]
    assert nestsave.load(path, at="b/c").tag == 1


class Tied(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.layers = nnx.List([nnx.Linear(2, 2, rngs=rngs), nnx.Linear(2, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)])
        self.layers[1].kernel = self.layers[0].kernel

    def __call__(self, x):
        return self.layers[2](self.layers[1](self.layers[0](x)))


def test_nnx_module_loads_as_its_state(again):
    model = Tied(0)
    state, _ = again([model, nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)])
    merged = nnx.merge(nnx.graphdef(Tied(1)), state)
    assert merged.layers[0].kernel is merged.layers[1].kernel
    assert_same(merged(jnp.ones((9, 2))), model(jnp.ones((9, 2))))


def test_equinox_modules_work_after_loading(again):
    linear = eqx.nn.Sequential([eqx.nn.Linear(2, 3, key=jax.random.key(0)), eqx.nn.LayerNorm(3)])
    norm, state = eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="batch")
    loaded = again([linear, norm, state, eqx.nn.MLP(2, 2, 2, 1, key=jax.random.key(0))])
    assert eqx.tree_equal(loaded[:3], [linear, norm, state])
    assert_same(eqx.filter_jit(loaded[0])(jnp.arange(2.0)), eqx.filter_jit(linear)(jnp.arange(2.0)))
    assert loaded[2].get(loaded[1].batch_counter) == 0
    assert "relu" in repr(loaded[3].activation)


@jax.tree_util.register_pytree_node_class
class Plain:
    def __init__(self, w, label):
        self.w, self.label, self.handle = w, label, object()

    def tree_flatten(self):
        return (self.w,), self.label

    @classmethod
    def tree_unflatten(cls, label, children):
        return cls(*children, label)


class Keyed:
    def __init__(self, w):
        self._hidden = w


jax.tree_util.register_pytree_with_keys(
    Keyed, lambda node: ([(jax.tree_util.DictKey("w"), node._hidden)], 5), lambda _, children: Keyed(*children)
)


def test_custom_nodes(again):
    plain, keyed = again([Plain(jnp.ones(2), "x"), Keyed(jnp.ones(2))])
    assert_same((type(plain), plain.w, plain.label), (Plain, jnp.ones(2), "x"))
    assert "placeholder" in repr(plain.handle)
    assert_same((keyed.w, keyed.aux_data), (jnp.ones(2), 5))


def test_flax_state_loads_with_no_framework_and_saves_again(path):
    state = FrozenDict(a=nnx.Param(jnp.ones(2)), b=optax.adam(0.1).init(jnp.ones(2)))
    nestsave.save(path, state)
    code = """
        import nestsave, sys
        loaded = nestsave.load(sys.argv[1], to="numpy")
        assert loaded["a"].value.sum() == 2 and loaded["b"][0].count == 0
        assert not {"jax", "flax", "optax"} & set(sys.modules)
        nestsave.save(sys.argv[1], loaded)
    """
    run(code, path)
    assert jax.tree.structure(nestsave.load(path)) == jax.tree.structure(state)


def test_tensors_that_nnx_would_drop_are_refused(path):
    model, table = Tied(0), jnp.ones(5)
    model.lookup = lambda at: table[at]
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"cannot save model .*attribute lookup"):
        nestsave.save(path, {"model": model})


def test_equinox_shared_weights(path):
    def make(seed):
        layers = tuple(eqx.nn.Linear(2, 2, key=key) for key in jax.random.split(jax.random.key(seed)))
        return eqx.nn.Shared(layers, lambda pair: pair[1].weight, lambda pair: pair[0].weight)

    nestsave.save(path, make(0))
    assert eqx.tree_equal(nestsave.load(path, like=make(1))(), make(0)())
