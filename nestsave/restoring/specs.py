"""What a live tensor asks of the values that go into it, and how to make or fill one like it."""

import sys
from typing import Any, NamedTuple

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.sharding import layouts
from nestsave.tensors import dtypes, libraries, numpy_adapter, regions
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tree.optimizers import is_distributed

KEY = "key:"  # starts the variant of a JAX PRNG key, which is stored as its words


class Spec(NamedTuple):
    library: str
    dtype: DType  # carried
    shape: Shape
    variant: str = ""
    like: Any = None  # the tensor whose device and layout to follow


def spec_of(tensor: Any, library: str) -> Spec:
    if library == "torch":
        dtype = dtypes.named(str(tensor.dtype).removeprefix("torch."))
        if dtype is None:
            raise UnsupportedTypeError(f"no file can hold {tensor.dtype}")
        if is_distributed(tensor):
            from nestsave.sharding import torch_layout

            torch_layout.check(tensor)
        return Spec(library, dtype, tuple(tensor.shape), "", tensor)
    if isinstance(tensor.dtype, np.dtype):
        variant = numpy_adapter.variant(tensor) if library == "numpy" else ""
        return Spec(library, dtypes.carried(tensor.dtype), tuple(tensor.shape), variant, tensor)
    jax, algorithms = sys.modules["jax"], []

    def words(key: Any) -> Any:
        algorithms.append(jax.random.key_impl(key))
        return jax.random.key_data(key)

    data = jax.eval_shape(words, jax.ShapeDtypeStruct(tensor.shape, tensor.dtype))
    return Spec(library, data.dtype, data.shape, f"{KEY}{algorithms[0]}", tensor)


def label(dtype: DType, variant: str) -> str:
    return variant if variant.startswith(KEY) else dtypes.label(dtype)


def why_not_writable(spec: Spec) -> str | None:
    tensor = spec.like
    if spec.library == "jax":
        return "JAX arrays cannot be changed"
    if spec.library == "torch":
        if tensor.is_meta:
            return "a meta tensor has no memory"
        if is_distributed(tensor):
            return None
        torch = sys.modules["torch"]
        if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
            return "a subclass of Tensor may hold more than its values"
        if tensor.numel() and not tensor.untyped_storage().nbytes():
            return "its storage has been freed"
    elif spec.library == "numpy" and not tensor.flags.writeable:
        return "the array is read-only"
    strides = tensor.stride() if spec.library == "torch" else tensor.strides
    if 0 in strides and 0 not in spec.shape and any(n > 1 and not stride for n, stride in zip(spec.shape, strides)):
        return "it is broadcast, so its elements share memory"
    return None


def allocate(spec: Spec, device: Any) -> Any:
    """New memory to read straight into, or None if the tensor is better made from a host array."""
    like = spec.like
    if spec.library not in ("torch", "cupy") or like is None:
        return None
    adapter = libraries.adapter(spec.library)
    place = adapter.device(device if getattr(like, "is_meta", False) else like.device)
    if spec.library == "torch" and spec.shape == like.shape and not like.is_contiguous():
        torch = sys.modules["torch"]
        return torch.empty_like(like, dtype=getattr(torch, dtypes.label(spec.dtype)), device=place or "cpu")
    return None if place is None else adapter.empty(spec.dtype, spec.shape, place)


def make(spec: Spec, array: Array, device: Any) -> Any:
    """A tensor that takes over a host array."""
    adapter, dtype = libraries.adapter(spec.library), dtypes.carried(array.dtype)
    place = _jax_place(spec.like, device) if spec.library == "jax" else None
    tensors = adapter.from_host([array if array.dtype == dtype else array.view(dtype)], place)
    return adapter.dress(tensors, spec.variant)[0]


def spread(spec: Spec) -> layouts.Spread | None:
    """How the tensor lies on several processes or devices, if it does."""
    if spec.library == "torch" and is_distributed(spec.like):
        from nestsave.sharding import torch_layout

        return torch_layout.Spread(spec.like, spec.dtype)
    if spec.library == "jax" and len(getattr(place := _jax_place(spec.like, None), "device_set", ())) > 1:
        from nestsave.sharding import jax_layout

        return jax_layout.Spread(place, spec.dtype, spec.shape, spec.variant)
    return None


def _jax_place(like: Any, device: Any) -> Any:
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
            out.detach()[index].copy_(make(spec, array, None))
    elif spec.library == "cupy":
        with out.device:
            out[index] = sys.modules["cupy"].asarray(array.view(out.dtype))
    else:
        np.asarray(out)[index] = array.view(out.dtype)
