"""Checks for each of two JAX processes with two devices."""

import itertools

import jax
import numpy as np
import pytest
from jax import numpy as jnp
from jax.sharding import PartitionSpec
from sharding.launching import bytes_read, job, run_checks

import nestsave

RANK, SIZE, PORT, DIRECTORY = job()
ADDRESS = f"127.0.0.1:{PORT}"
jax.distributed.initialize(ADDRESS, SIZE, RANK, initialization_timeout=120, coordinator_bind_address=ADDRESS)
MESH = jax.sharding.Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
SPECS = [(), ("x",), (None, "x"), ("y",), ("x", "y"), ("y", "x"), (("x", "y"),)]


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)


def sharding(*spec):
    return jax.NamedSharding(MESH, PartitionSpec(*spec))


def spread(array, *spec):
    return jax.make_array_from_callback(array.shape, sharding(*spec), array.__getitem__)


def assert_holds(array, expected, *spec):
    assert array.sharding == sharding(*spec) and array.dtype == expected.dtype
    assert all(np.array_equal(shard.data, expected[shard.index]) for shard in array.addressable_shards)


def check_every_sharding_loads_into_every_other():
    for whole in (counting(8, 6), counting(0, 2)):
        nestsave.save_sharded(DIRECTORY / "shardings", [spread(whole, *spec) for spec in SPECS])
        for spec, dtype in itertools.product(SPECS, (np.float32, jnp.bfloat16)):
            like = [jax.ShapeDtypeStruct(whole.shape, dtype, sharding=sharding(*spec))] * len(SPECS)
            for array in nestsave.load(DIRECTORY / "shardings", like=like, cast=True):
                assert_holds(array, whole.astype(dtype), *spec)


def check_keys_counters_and_local_arrays():
    words = counting(4, 2, dtype=np.uint32)
    state = {
        "grid": spread(counting(8, 6), "x", "y"),
        "keys": jax.random.wrap_key_data(spread(words, "x")),
        "count": 3,
        "weak": jax.jit(lambda: 0.5, out_shardings=sharding())(),
        "own": jax.random.key(RANK),
    }
    nestsave.save_sharded(DIRECTORY / "jax", state)
    loaded = nestsave.load(DIRECTORY / "jax", like=state | {"count": spread(np.array(0, np.int32))})
    assert_holds(loaded["grid"], counting(8, 6), "x", "y")
    assert_holds(loaded["count"], np.array(3, np.int32))
    assert_holds(loaded["weak"], np.array(0.5, np.float32))
    assert loaded["weak"].weak_type and state["weak"].weak_type
    assert loaded["keys"].sharding == state["keys"].sharding and loaded["own"] == state["own"]
    for shard in jax.random.key_data(loaded["keys"]).addressable_shards:
        assert np.array_equal(shard.data, words[shard.index])


def check_what_torch_saved_loads_and_only_the_own_part_is_read():
    like = jax.ShapeDtypeStruct((600, 500), np.float32, sharding=sharding("x"))
    made, count = bytes_read(lambda bar: nestsave.load(DIRECTORY / "tensors", at="rows", like=like, progress=bar))
    assert_holds(made, counting(600, 500), "x")
    assert count == 300 * 500 * 4
    like = spread(np.zeros((12, 10), jnp.bfloat16), "y", "x")
    made = nestsave.load(DIRECTORY / "tensors", at="columns", like=like)
    assert_holds(made, counting(12, 10, dtype=jnp.bfloat16), "y", "x")


def check_plain_save_points_to_save_sharded():
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"cannot save w .*nestsave\.save_sharded"):
        nestsave.save(DIRECTORY / "never.nest", {"w": spread(counting(4), "x")})


def check_a_disagreement_reaches_both():
    with pytest.raises(nestsave.MismatchError, match="disagree on w"):
        nestsave.save_sharded(DIRECTORY / "never", {"w": spread(counting(4 + 4 * RANK), "x")})


def check_history_in_the_background_survives_donation():
    add, array = jax.jit(lambda array: array + 1, donate_argnums=0), spread(counting(8), "x")
    with nestsave.History(DIRECTORY / "jax-run", keep_last=2) as history:
        for step in range(3):
            history.save_async(step, {"w": array})
            array = add(array)
    assert history.steps() == [1, 2]
    assert_holds(add(history.load(like={"w": array})["w"]), counting(8) + 3, "x")


def check_a_rank_that_never_calls_is_named():
    if not RANK:
        with pytest.raises(nestsave.NestsaveError, match=r"rank 1 has been silent for 0\.2 s"):
            nestsave.save_sharded(DIRECTORY / "jax", {}, timeout=0.2)
    assert nestsave.load(DIRECTORY / "jax", at="count") == 3


run_checks(globals())
