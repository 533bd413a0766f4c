"""A tree's tensors as one vector with named axes, and as zeros."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nestsave.errors import AbsentPathError, MismatchError, UnsupportedTypeError
from nestsave.packing import parsing
from nestsave.restoring import casts, specs
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import DType
from nestsave.text import counted, plain
from nestsave.tree import code, records, registry
from nestsave.tree.live import Live
from nestsave.tree.names import Names
from nestsave.tree.nodes import BOX, REFUSED, Type
from nestsave.tree.paths import Path, suggest

# Axes keep their tree with these in it. They load as themselves anywhere, so axes need nothing else to be saved.
_Part = records.record("nestsave.Part", "start shape dtype")
_Unbuilt = records.class_for(Type(BOX, "unbuilt", "", ("value", "name")))  # for `from_state`, once it has tensors


class Axes(Mapping[Path, slice]):
    """Where each tensor of a tree lies in its vector: `axes["l1/weight"]` is a slice, and so is `axes["l1"]`."""

    def __init__(self, skeleton: Any) -> None:
        self._live = Live(skeleton)
        self._nodes = self._live.tree.where(_Part._origin.__eq__)
        self._parts = {node: _slice(self._live[node]) for node in self._nodes}
        self._is_mixed = len({self._live[node].dtype for node in self._nodes}) > 1
        self.size: int = max((part.stop for part in self._parts.values()), default=0)

    @cached_property
    def _names(self) -> tuple[Names, list[int]]:
        names = Names()
        return names, names.of_nodes(self._live.tree)

    @cached_property
    def _by_name(self) -> dict[int, int]:
        """Where keys read alike, the first."""
        return {self._names[1][node]: node for node in reversed(self._nodes)}

    def __getitem__(self, path: Path) -> slice:
        names, of_nodes = self._names
        if not isinstance(path, str):
            nodes = self._live.tree.among(self._nodes, self._live.paths.find(path))
        elif (name := names.find(path)) is None:
            nodes = []
        elif name in self._by_name:
            nodes = [self._by_name[name]]
        else:
            nodes = [node for node in self._nodes if names.above(of_nodes[node], names.depths[name]) == name]
        if not nodes:
            known = [key for key, _ in zip(self, range(20_000)) if isinstance(key, str)]
            raise AbsentPathError(f"the vector has no part at {plain(str(path))}; {suggest(str(path), known)}")
        parts = {(self._parts[node].start, self._parts[node].stop) for node in nodes}
        start, stop = min(parts)[0], max(parts)[1]
        if sum(high - low for low, high in parts) != stop - start:
            raise MismatchError(f"the tensors at {plain(str(path))} are not next to each other; ask for each of them")
        return slice(start, stop)

    def __iter__(self) -> Iterator[Path]:
        names, of_nodes = self._names
        for node in self._nodes:
            is_first = self._by_name[of_nodes[node]] == node
            yield names.text(of_nodes[node]) if is_first else self._live.paths.of(node) or ()

    def __len__(self) -> int:
        return len(self._nodes)

    def __repr__(self) -> str:
        return f"<Axes: {counted(len(self), 'part')} in a vector of {self.size:,}>"

    def unravel(self, vector: Any) -> Any:
        """The tree, with views of `vector` as its tensors. In a tree of mixed dtypes, each part gets its own back."""
        if (library := libraries.library_of(type(vector))) is None:
            raise TypeError(f"unravel takes a tensor, not {type(vector).__name__}")
        if tuple(vector.shape) != (self.size,):
            raise MismatchError(f"the axes describe a vector of shape ({self.size},), not {tuple(vector.shape)}")
        tensors: dict[Hashable, Any] = {}
        leaves = {}
        for node, where in self._parts.items():
            part = self._live[node]
            # JAX cannot donate one buffer twice, so its ties come apart.
            if library == "jax" or part not in tensors:
                view = vector[where].reshape(part.shape)
                tensors[part] = _as(view, library, _dtype(part.dtype)) if self._is_mixed else view
            leaves[node] = tensors[part]
        return self._live.rebuilt(leaves, 0, {"unbuilt": _build_registered})


def _saved_axes(skeleton: Any) -> Axes:
    with parsing("the state of an Axes"):
        return Axes(skeleton)


registry.register(Axes, to_state=lambda axes: axes._live[0], from_state=_saved_axes, name="nestsave.Axes")


def _slice(part: Any) -> slice:
    return slice(part.start, part.start + math.prod(part.shape))


def _dtype(label: str) -> DType:
    return np.dtype(label) if (named := dtypes.named(label)) is None else named


def _build_registered(_: int, children: list[Any]) -> Any:
    state, name = children
    if name not in registry.BY_NAME:
        raise UnsupportedTypeError(f"the tree holds a {plain(name)}; call nestsave.register for it before unravel")
    return registry.BY_NAME[name].from_state(state)


def _as(tensor: Any, library: str, dtype: DType) -> Any:
    if dtypes.label(dtype) == str(tensor.dtype).removeprefix("torch."):
        return tensor
    if dtype.kind != "c" and "complex" in str(tensor.dtype):
        tensor = tensor.real
    if library == "torch":
        return tensor.to(getattr(sys.modules["torch"], dtypes.label(dtype)))
    return tensor.astype(dtypes.real(dtype))


def _module(library: str) -> Any:
    return sys.modules["jax.numpy" if library == "jax" else library]


def _numeric(live: Live, action: str) -> dict[int, specs.Spec]:
    """The tensors of numbers outside static fields. Others, such as PRNG keys and strings, are like any other leaf."""
    found = {}
    for node, _ in live.walk(0, lambda _: False):
        if live.tree.type(node) == REFUSED:
            value, error = live.tree.payloads[node]
            if code.holds_tensors(value) or isinstance(value, dict | list):
                where = live.paths.describe(node)
                raise UnsupportedTypeError(f"cannot {action} {where} ({code.name_of(type(value))}): {error}")
        elif live.is_tensor(node):
            spec = specs.spec_of(live[node], live.tree.type(node).kind)
            if casts.widened(spec.dtype) is not None and not spec.variant.startswith(specs.KEY):
                found[node] = spec
    return found


def _composites(live: Live) -> list[int]:
    nodes = (node for node, _ in live.walk(0, lambda _: False))
    return [node for node in nodes if live.tree.type(node).kind in ("masked", "sparse") and live.is_composite(node)]


def ravel(tree: Any) -> tuple[Any, Axes]:
    """One new vector of all the numeric tensors of a tree, in their own library, and the axes that name its parts.

    Tied tensors share a part. Mixed dtypes are widened, and it is an error if no dtype holds every value.
    """
    live = Live(tree)
    found = _numeric(live, "ravel")
    for node in _composites(live):
        raise UnsupportedTypeError(f"cannot ravel {live.paths.describe(node)}: make it a dense array first")
    library = next((spec.library for spec in found.values()), "numpy")
    for node, spec in found.items():
        if spec.library != library or not hasattr(spec.like, "reshape"):
            what = "abstract" if spec.library == library else f"a {spec.library} tensor among {library} tensors"
            raise UnsupportedTypeError(f"cannot ravel {live.paths.describe(node)}: it is {what}")
    dtype = _common({spec.dtype for spec in found.values()}, library)
    parts: dict[Hashable, Any] = {}
    leaves, pieces, size = {}, [], 0
    for node, spec in found.items():
        if (tie := live.tie(node)) not in parts:
            _check_exact(live, node, spec, dtype)
            parts[tie] = _Part(size, spec.shape, dtypes.label(spec.dtype))
            pieces.append(_as(np.asarray(spec.like) if library == "numpy" else spec.like, library, dtype).reshape(-1))
            size += math.prod(spec.shape)
        leaves[node] = parts[tie]

    def defer(node: int, children: list[Any]) -> Any:
        return _Unbuilt(children[0], live.tree.type(node).name)

    vector = _module(library).concatenate(pieces) if pieces else np.empty(0, dtype)
    return vector, Axes(live.rebuilt(leaves, 0, {"registered": defer}))


def _common(found: set[DType], library: str) -> DType:
    if len(found) < 2:
        return next(iter(found), np.dtype(np.float32))
    dtype = np.result_type(*(wide for wide in map(casts.widened, found) if wide is not None))
    return sys.modules["jax"].dtypes.canonicalize_dtype(dtype) if library == "jax" else dtype


def _check_exact(live: Live, node: int, spec: specs.Spec, dtype: DType) -> None:
    """Only integers can be lost, where the widest dtype is a float or (in JAX) has only 32 bits."""
    if spec.dtype == dtype or spec.dtype.kind not in "iu" or 0 in spec.shape:
        return
    most = int(np.iinfo(dtype).max) if dtype.kind in "iu" else 2 ** (np.finfo(dtype).nmant + 1)
    if np.iinfo(spec.dtype).max > most:
        values = spec.like.cpu().numpy() if spec.library == "torch" else spec.like
        if (largest := max(int(values.max()), -int(values.min()))) > most:
            raise UnsupportedTypeError(
                f"cannot ravel {live.paths.describe(node)}: it reaches {largest:,}, and the vector's dtype, {dtype},"
                f" is exact only up to {most:,}. Leave it out of the tree."
            )


def zeros_like(tree: Any) -> Any:
    """A tree of new containers in which each numeric tensor is zeros. Ties and all other leaves stay as they are."""
    live = Live(tree)
    zeros: dict[Hashable, Any] = {}
    leaves = {}
    for node, spec in _numeric(live, "make zeros like").items():
        if (tie := live.tie(node)) not in zeros:
            zeros[tie] = _module(spec.library).zeros_like(spec.like)
        leaves[node] = zeros[tie]
    for node in _composites(live):
        leaves[node] = _module("torch" if live.tree.type(node).kind == "sparse" else "numpy").zeros_like(live[node])
    return live.rebuilt(leaves)
