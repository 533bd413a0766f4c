"""Make the inputs, each from a count, and tell whether a result equals one."""

import itertools
from typing import Any

import jax
import numpy as np
import optax
import torch

from benchmarks import models
from benchmarks.peers import State


def in_library(arrays: State, library: str) -> State:
    """NumPy arrays as a library's own, with no copy where the library allows it."""
    if library == "torch":
        return {name: torch.from_numpy(array) for name, array in arrays.items()}
    return jax.block_until_ready(jax.device_put(arrays)) if library == "jax" else arrays


def _layers(count: int, *shapes: tuple[int, ...]) -> State:
    generator = np.random.default_rng(0)
    return {
        f"layer{n}.weight": generator.random(shape, np.float32)
        for n, shape in zip(range(count), itertools.cycle(shapes))
    }


def model(name: str, percent: int) -> State:
    """An even sample of a model's tensors, or past 100 percent several copies of them."""
    tensors = list(models.mapped(name).items())[:: 100 // percent | 1]  # odd, to take weights and biases
    copies = range(max(percent // 100, 1))
    return {f"{copy or ''}{key}": tensor.numpy().copy() for copy in copies for key, tensor in tensors}


def toy(count: int) -> State:
    return _layers(count, (64, 64), (64,))


def one_tensor(megabytes: int) -> State:
    return _layers(1, (megabytes * 25, 10_000))


def transposed(count: int) -> State:
    return {name: array.T for name, array in _layers(count, (1000, 1500)).items()}


def medium(count: int) -> State:
    return _layers(count, (100, 250))


def scalars(count: int) -> list[Any]:
    return [(n, n / 3, str(n), n % 8 == 3)[n % 4] for n in range(count)]


def deep(depth: int) -> State:
    return chained(list(range(depth)))


def chained(values: list[Any]) -> Any:
    tree = None
    for value in reversed(values):
        tree = {"value": value, "next": tree}
    return tree


def unchained(tree: Any) -> list[Any]:
    values = []
    while tree is not None:
        values.append(tree["value"])
        tree = tree["next"]
    return values


def optax_state(blocks: int) -> Any:
    """The parameters of some feed-forward blocks, and the state of clipped AdamW after one update."""
    generator = np.random.default_rng(0)

    def dense(rows: int, columns: int) -> State:
        return {"kernel": generator.standard_normal((rows, columns), np.float32), "bias": np.ones(columns, np.float32)}

    params = jax.device_put([{"up": dense(256, 1024), "down": dense(1024, 256)} for _ in range(blocks)])
    optimizer = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(1e-3, 1000)))
    _, state = optimizer.update(params, optimizer.init(params), params)
    return jax.block_until_ready({"params": params, "optimizer": state})


def _same_tensor(found: Any, expected: Any) -> bool:
    found, expected = np.asarray(found), np.asarray(expected)
    return found.dtype == expected.dtype and np.array_equal(found, expected)


def same(found: Any, expected: Any) -> bool:
    """Equal in values and types, at any depth."""
    pairs = [(found, expected)]
    while pairs:
        found, expected = pairs.pop()
        if type(found) is not type(expected):
            return False
        if isinstance(expected, dict):
            if found.keys() != expected.keys():
                return False
            pairs.extend((found[key], value) for key, value in expected.items())
        elif isinstance(expected, list | tuple):
            if len(found) != len(expected):
                return False
            pairs.extend(zip(found, expected))
        elif not (_same_tensor(found, expected) if hasattr(expected, "shape") else found == expected):
            return False
    return True
