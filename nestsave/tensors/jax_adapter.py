"""JAX arrays."""

import math
from collections.abc import Hashable, Iterator
from typing import Any

import jax
import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import dtypes, libraries, numpy_adapter, regions, staging
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.regions import Region
from nestsave.tensors.source import Deferred, Source, Tiled

_SMALL = 4 << 20
_DEFAULT = object()  # JAX's default device, to which an array is not committed


def _is_key(tensor: Any) -> bool:
    return not isinstance(tensor.dtype, np.dtype)


def variant(tensor: Any, *, sharded: bool = False) -> str:
    if isinstance(tensor, jax.core.Tracer):
        raise UnsupportedTypeError("a tracer has no values; save outside jit, grad and vmap")
    if tensor.is_deleted():
        raise UnsupportedTypeError("it was deleted or donated, so it has no values")
    if not (sharded or tensor.is_fully_addressable or tensor.is_fully_replicated):
        raise UnsupportedTypeError(libraries.SHARDED)
    if _is_key(tensor):
        return f"key:{jax.random.key_impl(tensor)}"
    return "weak" if tensor.weak_type else ""


def identities(tensors: list[Any]) -> list[Hashable]:
    return list(map(id, tensors))


def box_of(index: tuple[slice, ...], shape: Shape) -> Region:
    """A shard's index as a region. An array of keys has more axes in a file than its index knows."""
    return (*(range(length)[part] for part, length in zip(index, shape)), *regions.whole(shape[len(index) :]))


class _Shards(Tiled):
    """An array on several devices, read shard by shard so that it is never assembled."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        shards = {box_of(shard.index, self.shape): shard.data for shard in tensor.addressable_shards}
        self._shards = {box: _on_one_device(data) for box, data in shards.items()}
        self.gpu = getattr(next(iter(self._shards.values())), "gpu", None)

    def tiles(self, region: Region) -> Iterator[tuple[Source, Region, Region]]:
        for box, shard in self._shards.items():
            if shared := regions.overlap(box, region):
                yield shard, *shared


class _Copied(Deferred):
    """An array that only JAX can read. It keeps a host copy of whatever it converts, so it converts slices."""

    def __init__(self, tensor: Any) -> None:
        super().__init__(tensor.dtype, tensor.shape)
        self._tensor = tensor

    def fill(self, start: int, out: Array) -> None:
        for region, part in self.parts(start, out):
            values = jax.lax.dynamic_slice(self._tensor, [axis.start for axis in region], regions.extent(region))
            part[:] = dtypes.as_bytes(np.ascontiguousarray(values))


def _gpu(place: Any) -> int | None:
    is_cuda = place.platform == "gpu" and "cuda" in place.client.platform_version
    return place.local_hardware_id if is_cuda else None


def _is_one_cpu(first: Any, *others: Any) -> bool:
    return not others and _gpu(first) is None and first.platform == "cpu"


def _staged(tensor: Any) -> staging.DeviceTensor | None:
    """The memory of an array on one GPU, if it is plainly its values in C order."""
    ordinal = _gpu(*tensor.devices())
    if ordinal is None or not tensor.size or tensor.sharding.memory_kind != "device" or staging.unavailable():
        return None
    layout = tensor.format.layout
    is_packed = jax.dtypes.itemsize_bits(tensor.dtype) < 8 and tensor.dtype != bool
    if is_packed or layout is None or layout.tiling or layout.major_to_minor != tuple(range(tensor.ndim)):
        return None
    address = tensor.block_until_ready().unsafe_buffer_pointer()
    return staging.DeviceTensor(tensor, ordinal, address, tensor.dtype, tensor.shape, None)


def _on_one_device(tensor: Any) -> Source:
    if staged := _staged(tensor):
        return staged
    return np.asarray(tensor) if _is_one_cpu(*tensor.devices()) or tensor.nbytes < _SMALL else _Copied(tensor)


def _source(tensor: Any) -> Source:
    if _is_key(tensor):
        tensor = jax.random.key_data(tensor)
    if len(tensor.devices()) == 1:
        return _on_one_device(tensor)
    return _on_one_device(tensor.addressable_data(0)) if tensor.is_fully_replicated else _Shards(tensor)


def sources(tensors: list[Any]) -> list[Source]:
    # Asking each array for its devices would take longer than all else that is done with a small one.
    shardings = {id(sharding): sharding for sharding in (tensor.sharding for tensor in tensors)}
    on_host = {key for key, sharding in shardings.items() if _is_one_cpu(*sharding.device_set)}
    return [np.asarray(t) if id(t.sharding) in on_host and not _is_key(t) else _source(t) for t in tensors]


targets = sources


def holds(dtype: DType) -> bool:
    dtype = dtypes.real(dtype)
    known = hasattr(jax.numpy, dtypes.label(dtype)) and dtype.names is None
    return known and jax.dtypes.canonicalize_dtype(dtype) == dtype


def device(wanted: Any) -> Any:
    if wanted is None:
        return None if jax.default_backend() == "cpu" else _DEFAULT
    if isinstance(wanted, jax.Device):
        return wanted
    kind, number = libraries.parse_device(wanted)
    try:
        found = jax.local_devices(backend="gpu" if kind == "cuda" else kind)
    except RuntimeError:
        found = []
    libraries.check_device(wanted, "jax", number, len(found))
    return found[number or 0]


def empty(dtype: DType, shape: Shape, place: Any) -> Any:
    """Nothing else has seen this buffer yet, so it may be filled in place. Each new shape costs a compilation."""
    target = jax.local_devices()[0] if place is _DEFAULT else place
    if math.prod(shape) * dtype.itemsize < _SMALL or _gpu(target) is None or staging.unavailable():
        return None
    tensor = jax.numpy.zeros(shape, dtypes.real(dtype), device=None if place is _DEFAULT else place)
    return tensor if _staged(tensor) else None


def from_host(arrays: list[Array], place: Any) -> list[Any]:
    arrays = numpy_adapter.from_host(arrays, None)
    return jax.block_until_ready(jax.device_put(arrays, None if place is _DEFAULT else place))


def dress(tensors: list[Any], variant: str) -> list[Any]:
    # Donation needs a tie's buffers to be separate.
    first = {id(tensor): at for at, tensor in reversed(list(enumerate(tensors)))}
    tensors = [tensor if first[id(tensor)] == at else tensor.copy() for at, tensor in enumerate(tensors)]
    if variant == "weak":
        weaken = jax.lax.convert_element_type_p.bind
        return [weaken(tensor, new_dtype=tensor.dtype, weak_type=True, sharding=None) for tensor in tensors]
    if variant.startswith("key:"):
        return [jax.random.wrap_key_data(tensor, impl=variant.removeprefix("key:")) for tensor in tensors]
    return tensors
