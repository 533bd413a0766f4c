"""Rows for `ravel`, `unravel` and `zeros_like`, which touch no file."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
from jax.flatten_util import ravel_pytree

import nestsave
from benchmarks.harness import OURS
from benchmarks.peers import State
from benchmarks.wide import states
from benchmarks.wide.case import Case
from benchmarks.wide.race import Contender

Ravelled = tuple[Any, Callable[[Any], State]]


def _ours(state: State) -> Ravelled:
    vector, axes = nestsave.ravel(state)
    return vector, axes.unravel


def _numpy(state: State) -> Ravelled:
    ends = np.cumsum([array.size for array in state.values()]).tolist()
    parts = list(zip(state.items(), [0, *ends], ends))
    vector = np.concatenate(list(state.values()), axis=None)
    return vector, lambda vector: {name: vector[start:end].reshape(like.shape) for (name, like), start, end in parts}


def _torch(state: State) -> Ravelled:
    tensors = list(state.values())
    vector = torch._utils._flatten_dense_tensors(tensors)
    return vector, lambda vector: dict(zip(state, torch._utils._unflatten_dense_tensors(vector, tensors)))


_RAVELS = {
    "numpy": ("baseline: np.concatenate, and slices", _numpy),
    "torch": ("torch's flatten_dense_tensors", _torch),
    "jax": ("jax.flatten_util", ravel_pytree),
}


def _floats(case: Case) -> State:
    """The peers for NumPy and torch cannot give mixed dtypes back."""
    return {name: tensor for name, tensor in case.state.items() if "float" in str(tensor.dtype)}


def _row(case: Case, *, is_inverse: bool) -> list[Contender]:
    state = _floats(case)

    def contender(name: str, ravel: Callable[[State], Ravelled]) -> Contender:
        vector, unravel = case.ready(ravel(state))
        case.ready(unravel(vector))  # JAX compiles on the first call
        if is_inverse:
            return Contender(name, lambda: case.ready(unravel(vector)), check=lambda found: states.same(found, state))
        return Contender(
            name, lambda: case.ready(ravel(state)), check=lambda found: states.same(unravel(found[0]), state)
        )

    return [contender(OURS, _ours), contender(*_RAVELS[case.library])]


def ravel(case: Case) -> list[Contender]:
    return _row(case, is_inverse=False)


def unravel(case: Case) -> list[Contender]:
    return _row(case, is_inverse=True)


def zeros_like(case: Case) -> list[Contender]:
    zeros = {
        "numpy": lambda array: np.zeros(array.shape, array.dtype),
        "torch": torch.zeros_like,
        "jax": jax.numpy.zeros_like,
    }[case.library]
    expected = jax.tree.map(zeros, case.state)
    actions = {OURS: nestsave.zeros_like, "jax.tree.map": lambda state: jax.tree.map(zeros, state)}
    return [
        Contender(
            name, lambda action=action: case.ready(action(case.state)), check=lambda found: states.same(found, expected)
        )
        for name, action in actions.items()
    ]
