"""Find the adapter for an array library, without importing a library that is not in use."""

import importlib
import importlib.util
import sys
from collections.abc import Hashable
from typing import Any, Protocol, cast

from nestsave.tensors import staging
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.source import Deferred, Source

# The class of each library's tensors. "python" stands for strings and bytes that are too long to keep in a node.
_CLASSES = (("numpy", "ndarray"), ("torch", "Tensor"), ("jax", "Array"), ("jax.core", "Tracer"), ("cupy", "ndarray"))
NAMES = ("numpy", "torch", "jax", "cupy")
PYTHON = "python"
DEFERRED = "deferred"
SHARDED = "it is sharded over processes; call nestsave.save_sharded(directory, state) on every rank"


class Adapter(Protocol):
    """What each `*_adapter` module provides. A variant is what a library adds to dtype and shape, as a name."""

    def variant(self, tensor: Any) -> str:
        """Raises `UnsupportedTypeError` for a tensor that cannot be saved."""

    def identities(self, tensors: list[Any]) -> list[Hashable]:
        """Keys that are equal for the same view of the same memory, among these tensors."""

    def sources(self, tensors: list[Any]) -> list[Source]: ...

    def targets(self, tensors: list[Any]) -> list[Source]:
        """Like `sources`, for tensors that are about to be written in place."""

    def holds(self, dtype: DType) -> bool:
        """Whether the library, as it is configured now, keeps such values exactly."""

    def device(self, wanted: Any) -> Any:
        """The library's own name for a device that the user gave (or None), and None for plain host memory."""

    def empty(self, dtype: DType, shape: Shape, place: Any) -> Any:
        """A tensor on a device for `targets`, or None to have it made by `from_host`."""

    def from_host(self, arrays: list[Array], place: Any) -> list[Any]: ...

    def dress(self, tensors: list[Any], variant: str) -> list[Any]:
        """Make plain tensors into a variant. One that is listed twice is a tie."""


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


def unavailable(library: str) -> str | None:
    """Why tensors cannot be loaded into a library, if they cannot."""
    if library != PYTHON and not installed(library):
        return f"{library} is not installed"
    return staging.unavailable() if library == "cupy" else None


def parse_device(wanted: Any) -> tuple[str, int | None]:
    """The kind and number in `"cuda:1"`, `"gpu"`, `1` or a library's device. None gives no kind."""
    if wanted is None or isinstance(wanted, int):
        return "" if wanted is None else "cuda", wanted
    kind, _, number = str(wanted).partition(":")
    if number and not number.isdecimal():
        raise ValueError(f"device={wanted!r} is not like 'cpu', 'cuda' or 'cuda:1'")
    return "cuda" if kind == "gpu" else kind, int(number) if number else None


def check_device(wanted: Any, library: str, number: int | None, count: int) -> None:
    if not 0 <= (number or 0) < count:
        raise ValueError(f"device={wanted!r} does not exist: {library} finds {count} of that kind on this machine")
