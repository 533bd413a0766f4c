"""Which boxes of a JAX array this process has."""

import functools
import math
from typing import Any

import jax
import numpy as np

from nestsave.sharding.layouts import Held, Team
from nestsave.tensors import dtypes, jax_adapter, memory, regions
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.jax_adapter import box_of

identity = id
variant = functools.partial(jax_adapter.variant, sharded=True)


def is_global(tensor: Any) -> bool:
    return not tensor.is_fully_addressable


def needs_others(tensor: Any) -> bool:
    return is_global(tensor) and not tensor.is_fully_replicated


@functools.lru_cache(maxsize=256)
def _team(sharding: Any) -> Team:
    return Team.of([device.process_index for device in sharding.device_set])


def held(tensor: Any) -> Held:
    data = tensor if isinstance(tensor.dtype, np.dtype) else jax.random.key_data(tensor)
    shards = {box_of(shard.index, data.shape): shard.data for shard in data.addressable_shards if shard.data.size}
    pieces = list(zip(shards, jax_adapter.sources(list(shards.values()))))
    return Held(data.dtype, data.shape, _team(data.sharding), pieces)


class Spread:
    """A new array with a sharding."""

    def __init__(self, sharding: Any, dtype: DType, shape: Shape, variant: str) -> None:
        self._sharding, self._dtype, self._shape, self._variant = sharding, dtypes.real(dtype), shape, variant
        indices = sharding.addressable_devices_indices_map(shape).values()
        self._all = list(dict.fromkeys(box_of(index, shape) for index in indices))
        self.boxes = list(filter(all, self._all))

    def open(self, existing: None) -> list[Array]:
        vectors = memory.Arena([math.prod(regions.extent(box)) * self._dtype.itemsize for box in self._all]).vectors
        self._host = {box: np.ndarray(regions.extent(box), self._dtype, data) for box, data in zip(self._all, vectors)}
        return [self._host[box] for box in self.boxes]

    def close(self) -> Any:
        # `device_put` would compare the whole array between the processes.
        made = jax.make_array_from_callback(
            self._shape, self._sharding, lambda index: self._host[box_of(index, self._shape)], self._dtype
        )
        return jax_adapter.dress([jax.block_until_ready(made)], self._variant)[0]
