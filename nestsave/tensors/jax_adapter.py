"""JAX arrays."""

from collections.abc import Hashable
from typing import Any

import jax
import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes, regions
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import Deferred, Source


def _is_key(tensor: Any) -> bool:
    return not isinstance(tensor.dtype, np.dtype)


def variant(tensor: Any) -> str:
    if isinstance(tensor, jax.core.Tracer):
        raise UnsupportedTypeError("a tracer has no values; save outside jit, grad and vmap")
    if tensor.is_deleted():
        raise UnsupportedTypeError("it was deleted or donated, so it has no values")
    if not tensor.is_fully_addressable and not tensor.is_fully_replicated:
        raise UnsupportedTypeError("part of it is in other processes")
    if _is_key(tensor):
        return f"key:{jax.random.key_impl(tensor)}"
    return "weak" if tensor.weak_type else ""


def identities(tensors: list[Any]) -> list[Hashable]:
    return list(map(id, tensors))


class _Shards(Deferred):
    """An array on several CPU devices, read shard by shard so that it is never assembled."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._shards = {
            tuple(range(length)[part] for part, length in zip(shard.index, self.shape)): np.asarray(shard.data)
            for shard in tensor.addressable_shards
        }

    def fill(self, start: int, out: Array) -> None:
        for region, part in self.parts(start, out):
            target = part.view(self.dtype).reshape(regions.extent(region))
            for box, values in self._shards.items():
                if shared := regions.overlap(box, region):
                    target[regions.slices(shared[1])] = values[regions.slices(shared[0])]


def _source(tensor: Any) -> Source:
    if _is_key(tensor):
        tensor = jax.random.key_data(tensor)
    return np.asarray(tensor) if tensor.is_fully_replicated else _Shards(tensor)


def sources(tensors: list[Any]) -> list[Source]:
    return list(map(_source, tensors))


def holds(dtype: DType) -> bool:
    dtype = dtypes.real(dtype)
    known = hasattr(jax.numpy, dtypes.label(dtype)) and dtype.names is None
    return known and jax.dtypes.canonicalize_dtype(dtype) == dtype


def wrap(arrays: list[Array], variant: str) -> list[Any]:
    # JAX may adopt host memory as it is, and donation needs a tie's buffers to be separate.
    first = {id(array): at for at, array in reversed(list(enumerate(arrays)))}
    arrays = [array if first[id(array)] == at else array.copy() for at, array in enumerate(arrays)]
    tensors = jax.block_until_ready(jax.device_put(arrays))
    if variant == "weak":
        weaken = jax.lax.convert_element_type_p.bind
        return [weaken(tensor, new_dtype=tensor.dtype, weak_type=True, sharding=None) for tensor in tensors]
    if variant.startswith("key:"):
        return [jax.random.wrap_key_data(tensor, impl=variant.removeprefix("key:")) for tensor in tensors]
    return tensors
