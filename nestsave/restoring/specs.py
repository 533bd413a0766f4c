"""What a live tensor asks of the values that go into it, and how to make or fill one like it."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.sharding import layouts
from nestsave.tensors import dtypes, libraries, numpy_adapter, regions
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tree.live import is_ordinary
from nestsave.tree.optimizers import is_distributed

KEY = "key:"  # starts the variant of a JAX PRNG key, which is stored as its words


class Spec(NamedTuple):
    library: str
    dtype: DType  # carried
    shape: Shape
    variant: str = ""


@functools.cache
def _from_torch(dtype: Any) -> DType | None:
    return dtypes.named(str(dtype).removeprefix("torch."))


def _is_distributed(tensor: Any) -> bool:
    return not is_ordinary(type(tensor)) and is_distributed(tensor)


def spec_of(tensor: Any, library: str) -> Spec:
    if library == "torch":
        if (dtype := _from_torch(tensor.dtype)) is None:
            raise UnsupportedTypeError(f"no file can hold {tensor.dtype}")
        if _is_distributed(tensor):
            from nestsave.sharding import torch_layout

            torch_layout.check(tensor)
        return Spec(library, dtype, tuple(tensor.shape))
    if isinstance(tensor.dtype, np.dtype):
        variant = numpy_adapter.variant(tensor) if library == "numpy" else ""
        return Spec(library, dtypes.carried(tensor.dtype), tuple(tensor.shape), variant)
    jax, algorithms = sys.modules["jax"], []

    def words(key: Any) -> Any:
        algorithms.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    data = jax.eval_shape(words, jax.ShapeDtypeStruct(tensor.shape, tensor.dtype))
    return Spec(library, data.dtype, data.shape, f"{KEY}{algorithms[0]}")


def specs_of(tensors: list[Any]) -> tuple[list[Spec | None], list[int]]:
    """The distinct specs, and each tensor's position among them. None is for one that `spec_of` must see alone."""
    numbers: dict[tuple[Any, ...], int] = collections.defaultdict(itertools.count().__next__)
    try:
        positions = [numbers[type(each), each.dtype, each.shape] for each in tensors]
    except RuntimeError:  # one has no shape
        return [None], [0] * len(tensors)
    found: list[Spec | None] = [None] * len(numbers)
    for number, tensor in dict(zip(positions, tensors)).items():
        if not is_distributed(tensor):
            with suppress(UnsupportedTypeError):
                found[number] = spec_of(tensor, libraries.library_of(type(tensor)) or "jax")
    return found, positions


def label(dtype: DType, variant: str) -> str:
    return variant if variant.startswith(KEY) else dtypes.label(dtype)


@functools.cache
def _fits_storage() -> Callable[[Any], bool]:
    """An import statement for each tensor would take longer than the check."""
    from nestsave.tensors.torch_adapter import fits_storage

    return fits_storage


def why_not_writable(spec: Spec, tensor: Any) -> str | None:
    if spec.library == "jax":
        return "JAX arrays cannot be changed"
    if spec.library == "torch":
        if tensor.is_meta:
            return "a meta tensor has no memory"
        if not is_ordinary(type(tensor)):
            return None if is_distributed(tensor) else "a subclass of Tensor may hold more than its values"
        if not _fits_storage()(tensor):
            return "its storage has been freed or cut short"
        if not tensor.data_ptr() and tensor.numel():
            return "it has no memory of its own"
    elif spec.library == "numpy" and not tensor.flags.writeable:
        return "the array is read-only"
    strides = tensor.stride() if spec.library == "torch" else tensor.strides
    if 0 in strides and tensor.nbytes and any(n > 1 and not stride for n, stride in zip(spec.shape, strides)):
        return "it is broadcast, so its elements share memory"
    return None


def allocate(spec: Spec, like: Any, device: Any) -> Any:
    """New memory to read straight into, or None if the tensor is better made from a host array."""
    if spec.library not in ("torch", "cupy") or like is None:
        return None
    if spec.library == "torch" and like.is_cpu and like.is_contiguous():
        return None
    adapter = libraries.adapter(spec.library)
    place = adapter.device(device if getattr(like, "is_meta", False) else like.device)
    if spec.library == "torch" and spec.shape == like.shape and not like.is_contiguous():
        torch = sys.modules["torch"]
        return torch.empty_like(like, dtype=getattr(torch, dtypes.label(spec.dtype)), device=place or "cpu")
    return None if place is None else adapter.empty(spec.dtype, spec.shape, place)


def make(library: str, variant: str, arrays: list[Array], place: Any) -> list[Any]:
    """Tensors that take over host arrays."""
    adapter = libraries.adapter(library)
    carried = [array.view(dtypes.carried(array.dtype)) if array.dtype.isbuiltin == 2 else array for array in arrays]
    return adapter.dress(adapter.from_host(carried, place), variant)


def spread(spec: Spec, like: Any) -> layouts.Spread | None:
    """How the tensor lies on several processes or devices, if it does."""
    if spec.library == "torch" and _is_distributed(like):
        from nestsave.sharding import torch_layout

        return torch_layout.Spread(like, spec.dtype)
    if spec.library == "jax" and len(getattr(place := jax_place(like, None), "device_set", ())) > 1:
        from nestsave.sharding import jax_layout

        return jax_layout.Spread(place, spec.dtype, spec.shape, spec.variant)
    return None


def jax_place(like: Any, device: Any) -> Any:
    """An array that was never committed to a device must stay free to move to the others that it is used with."""
    jax = sys.modules["jax"]
    if isinstance(like, jax.Array):
        return like.sharding if like.committed else None
    sharding = getattr(like, "sharding", None)
    if isinstance(getattr(sharding, "mesh", None), jax.sharding.AbstractMesh):
        sharding = (
            None if jax.sharding.get_mesh().empty else jax.NamedSharding(jax.sharding.get_mesh(), like.sharding.spec)
        )
    return libraries.adapter("jax").device(device) if sharding is None else sharding


def write(spec: Spec, out: Any, region: regions.Region, array: Array) -> None:
    """Copy values of the right dtype into a region of a tensor."""
    index: Any = (*regions.slices(region), ...)
    if spec.library == "torch":
        with sys.modules["torch"].inference_mode(out.is_inference()):
            out.detach()[index].copy_(*make(spec.library, spec.variant, [array], None))
    elif spec.library == "cupy":
        with out.device:
            out[index] = sys.modules["cupy"].asarray(array.view(out.dtype))
    else:
        np.asarray(out)[index] = array.view(out.dtype)
