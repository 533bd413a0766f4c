"""A save with each kind of the registry that needs JAX or Flax. Files know the classes as those of `example`."""

from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from flax import core, nnx

import nestsave


class Scaled:
    def __init__(self, unit: str, value: Any) -> None:
        self.unit, self.value = unit, value


class Hidden:
    """Its child is in none of its attributes."""


Scaled.__module__ = Hidden.__module__ = "example"
jax.tree_util.register_pytree_node(Scaled, lambda node: ([node.value], node.unit), lambda unit, x: Scaled(unit, *x))
jax.tree_util.register_pytree_node(Hidden, lambda _: ([4], "aux"), lambda *_: Hidden())


def jax_kinds(path: Path) -> None:
    state = {
        "array": jnp.array([1.5, -2], jnp.bfloat16),
        "weak": jnp.asarray(2.0),
        "key": jax.random.key(5, impl="threefry2x32"),
        "type": jnp.float32,
        "pytree": Scaled("m", jnp.array([3], jnp.int32)),
        "keyed": Hidden(),
        "frozen": core.FrozenDict({"a": 1}),
        "state": nnx.State({"w": nnx.Param(jnp.array([1.0]), tag="t")}),
        "axes": core.meta.Partitioned(jnp.array([2.0]), ("data",)),
    }
    nestsave.save(path, state)
