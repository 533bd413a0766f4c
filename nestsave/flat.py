"""A tree's tensors as one vector with named axes, and as zeros."""

import itertools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from nestsave import collector
from nestsave.errors import AbsentPathError, MismatchError, UnsupportedTypeError
from nestsave.packing import parsing
from nestsave.restoring import casts, specs
from nestsave.restoring.specs import Spec
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import DType, Shape
from nestsave.text import counted, plain
from nestsave.tree import code, records, registry, split
from nestsave.tree.live import Live, is_tensor, splitter
from nestsave.tree.names import Names, NodeNames
from nestsave.tree.nodes import BOX, REFUSED, VALUE, Parts, Type, take
from nestsave.tree.paths import Path, suggest

# Axes keep their tree with these in it. They load as themselves anywhere, so axes need nothing else to be saved.
_Part = records.record("nestsave.Part", "start shape dtype")
_Unbuilt = records.class_for(Type(BOX, "unbuilt", "", ("value", "name")))  # for `from_state`, once it has tensors
_PART = Parts(_Part._origin._replace(core=VALUE, fields=()))  # a leaf, since its fields would be most of the nodes


def _split_skeleton(cls: type) -> split.Splitter:
    return (lambda _: _PART) if cls is _Part else splitter(cls)


class Axes(Mapping[Path, slice]):
    """Where each tensor of a tree lies in its vector: `axes["l1/weight"]` is a slice, and so is `axes["l1"]`."""

    def __init__(self, skeleton: Any) -> None:
        # Walking it calls methods of its classes, which a load must not do.
        self._skeleton = skeleton

    @cached_property
    def _live(self) -> Live:
        return Live(self._skeleton, _split_skeleton)

    @cached_property
    def _nodes(self) -> list[int]:
        return self._live.tree.where(_PART.type.__eq__)

    @cached_property
    def _parts(self) -> list[tuple[int, Shape, str]]:
        return take(self._live.objects, self._nodes)

    @cached_property
    def size(self) -> int:
        with parsing("the state of an Axes"):
            return max((operator.index(start) + math.prod(shape) for start, shape, _ in self._parts), default=0)

    @cached_property
    def _names(self) -> tuple[Names, list[int]]:
        return (names := Names()), NodeNames(self._live.tree, names).column

    @cached_property
    def _runs(self) -> list[tuple[int, Shape, str, int]]:
        """The distinct parts in order. Neighbours of one shape and dtype come as the first of them, and a count."""
        runs, end = list[Any](), None
        for start, shape, dtype in self._positions:
            if start == end and shape and runs[-1][1:3] == [shape, dtype]:
                runs[-1][3] += 1
            else:
                runs.append([start, shape, dtype, 1])
            end = start + math.prod(shape)
        return runs

    @cached_property
    def _positions(self) -> dict[tuple[int, Shape, str], int]:
        return dict(zip(dict.fromkeys(self._parts), itertools.count()))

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
        parts = {(start, start + math.prod(shape)) for start, shape, _ in take(self._live.objects, nodes)}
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
        # JAX cannot donate one buffer twice, so its ties come apart.
        runs = [(*part, 1) for part in self._parts] if library == "jax" else self._runs
        is_mixed, tensors = len({dtype for _, _, dtype, _ in runs}) > 1, list[Any]()
        for start, shape, dtype, count in runs:
            views = _views(vector, start, shape, count)
            tensors += [_as(view, library, _dtype(dtype)) for view in views] if is_mixed else views
        if len(tensors) < len(self._parts):
            tensors = [tensors[self._positions[part]] for part in self._parts]
        return self._live.rebuilt(dict(zip(self._nodes, tensors)), 0, {"unbuilt": _build_registered})


registry.register(Axes, to_state=lambda axes: axes._skeleton, from_state=Axes, name="nestsave.Axes")


def _views(vector: Any, start: int, shape: Shape, count: int) -> list[Any]:
    """Taking a row is one call, where a slice and a reshape are two."""
    run = vector[start : start + count * math.prod(shape)]
    if count == 1:
        return [run if len(shape) == 1 else run.reshape(shape)]
    return list(map(run.reshape((count, *shape)).__getitem__, range(count)))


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


def _numeric(live: Live, action: str) -> tuple[dict[int, Spec], set[Spec]]:
    """The tensors of numbers outside static fields, and their distinct specs. PRNG keys and strings are not such."""
    for node in _exposed(live, REFUSED.__eq__):
        value, error = live.tree.payloads[node]
        if code.holds_tensors(value) or isinstance(value, dict | list):
            where = live.paths.describe(node)
            raise UnsupportedTypeError(f"cannot {action} {where} ({code.name_of(type(value))}): {error}")
    nodes = _exposed(live, is_tensor)
    distinct, positions = specs.specs_of(take(live.objects, nodes))
    found: dict[int, Any] = dict(zip(nodes, map(distinct.__getitem__, positions)))
    if None in distinct:
        found = {node: spec or specs.spec_of(live[node], live.tree.type(node).kind) for node, spec in found.items()}
        distinct = list(found.values())
    kept = {s for s in distinct if s and casts.widened(s.dtype) is not None and not s.variant.startswith(specs.KEY)}
    return found if kept.issuperset(distinct) else {node: spec for node, spec in found.items() if spec in kept}, kept


def _exposed(live: Live, test: Callable[[Type], object]) -> list[int]:
    return (live.tree.mask(test) & live.exposed).nonzero()[0].tolist()


def _composites(live: Live) -> list[int]:
    return list(filter(live.is_composite, _exposed(live, lambda origin: origin.kind in ("masked", "sparse"))))


@collector.paused()
def ravel(tree: Any) -> tuple[Any, Axes]:
    """One new vector of all the numeric tensors of a tree, in their own library, and the axes that name its parts.

    Tied tensors share a part. Mixed dtypes are widened, and it is an error if no dtype holds every value.
    """
    live = Live(tree)
    found, distinct = _numeric(live, "ravel")
    for node in _composites(live):
        raise UnsupportedTypeError(f"cannot ravel {live.paths.describe(node)}: make it a dense array first")
    library = next((spec.library for spec in found.values()), "numpy")
    for node, spec in found.items():
        if spec.library != library or (library == "jax" and not hasattr(live[node], "reshape")):
            what = "abstract" if spec.library == library else f"a {spec.library} tensor among {library} tensors"
            raise UnsupportedTypeError(f"cannot ravel {live.paths.describe(node)}: it is {what}")
    labels = {spec.dtype: dtypes.label(spec.dtype) for spec in distinct}
    dtype, ties = _common(set(labels), library), live.ties(list(found))
    leaves, pieces, size = dict[int, Any](), [], 0
    for node, spec in found.items():
        if ties.get(node, node) != node:
            leaves[node] = leaves[ties[node]]
            continue
        tensor = np.asarray(live.objects[node]) if library == "numpy" else live.objects[node]
        if len(labels) > 1:
            _check_exact(live, node, spec, dtype)
            tensor = _as(tensor, library, dtype)
        leaves[node] = tuple.__new__(_Part, (size, spec.shape, labels[spec.dtype]))
        pieces.append(tensor)
        size += math.prod(spec.shape)

    def defer(node: int, children: list[Any]) -> Any:
        return _Unbuilt(children[0], live.tree.type(node).name)

    vector = _joined(pieces, library) if pieces else np.empty(0, dtype)
    return vector, Axes(live.rebuilt(leaves, 0, {"registered": defer}))


def _joined(tensors: list[Any], library: str) -> Any:
    if library == "numpy":
        return np.concatenate(tensors, axis=None)
    return _module(library).concatenate([tensor.flatten() for tensor in tensors])


def _common(found: set[DType], library: str) -> DType:
    if len(found) < 2:
        return next(iter(found), np.dtype(np.float32))
    dtype = np.result_type(*(wide for wide in map(casts.widened, found) if wide is not None))
    return sys.modules["jax"].dtypes.canonicalize_dtype(dtype) if library == "jax" else dtype


def _check_exact(live: Live, node: int, spec: Spec, dtype: DType) -> None:
    """Only integers can be lost, where the widest dtype is a float or (in JAX) has only 32 bits."""
    if spec.dtype == dtype or spec.dtype.kind not in "iu" or 0 in spec.shape:
        return
    most = int(np.iinfo(dtype).max) if dtype.kind in "iu" else 2 ** (np.finfo(dtype).nmant + 1)
    if np.iinfo(spec.dtype).max > most:
        values = live[node].cpu().numpy() if spec.library == "torch" else live[node]
        if (largest := max(int(values.max()), -int(values.min()))) > most:
            raise UnsupportedTypeError(
                f"cannot ravel {live.paths.describe(node)}: it reaches {largest:,}, and the vector's dtype, {dtype},"
                f" is exact only up to {most:,}. Leave it out of the tree."
            )


@collector.paused()
def zeros_like(tree: Any) -> Any:
    """A tree of new containers in which each numeric tensor is zeros. Ties and all other leaves stay as they are."""
    live = Live(tree)
    found, distinct = _numeric(live, "make zeros like")
    ties, leaves = live.ties(list(found)), dict[int, Any]()
    zeros = {spec.library: _module(spec.library).zeros_like for spec in distinct} | {"numpy": _numpy_zeros}
    for node, spec in found.items():
        first = ties.get(node, node)
        leaves[node] = zeros[spec.library](live.objects[node]) if first == node else leaves[first]
    for node in _composites(live):
        leaves[node] = _module("torch" if live.tree.type(node).kind == "sparse" else "numpy").zeros_like(live[node])
    return live.rebuilt(leaves)


def _numpy_zeros(array: Any) -> Any:
    """`np.zeros` is five times as fast, and touches no memory, but keeps neither the class nor the order."""
    is_plain = type(array) is np.ndarray and array.flags.c_contiguous
    return np.zeros(array.shape, array.dtype) if is_plain else np.zeros_like(array)
