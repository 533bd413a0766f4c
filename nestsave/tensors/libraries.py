"""Find the adapter for an array library, without importing a library that is not in use."""

import importlib
import importlib.util
import sys
from collections.abc import Hashable
from typing import Any, Protocol, cast

from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import Deferred, Source

# The class of each library's tensors. "python" stands for strings and bytes that are too long to keep in a node.
_CLASSES = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("jax.core", "Tracer"))
NAMES = ("numpy", "torch", "jax")
PYTHON = "python"
DEFERRED = "deferred"


class Adapter(Protocol):
    """What each `*_adapter` module provides. A variant is what a library adds to dtype and shape, as a name."""

    def variant(self, tensor: Any) -> str:
        """Raises `UnsupportedTypeError` for a tensor that cannot be saved."""

    def identities(self, tensors: list[Any]) -> list[Hashable]:
        """Keys that are equal for the same view of the same memory."""

    def sources(self, tensors: list[Any]) -> list[Source]: ...

    def holds(self, dtype: DType) -> bool:
        """Whether the library, as it is configured now, keeps such values exactly."""

    def wrap(self, arrays: list[Array], variant: str) -> list[Any]:
        """Library tensors for host arrays. An array that is listed twice is a tie."""


def adapter(library: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"nestsave.tensors.{library}_adapter"))


def library_of(cls: type) -> str | None:
    if issubclass(cls, Deferred):
        return DEFERRED
    for module, name in _CLASSES:
        base = getattr(sys.modules.get(module), name, None)
        if base is not None and issubclass(cls, base):
            return module.partition(".")[0]
    return None


def installed(library: str) -> bool:
    if library not in NAMES:
        return False
    if library in sys.modules:
        return sys.modules[library] is not None
    return importlib.util.find_spec(library) is not None
