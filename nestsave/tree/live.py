"""A tree that remembers its objects, so that it can be made again around other leaves."""

import collections
import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from nestsave import collector
from nestsave.errors import NestsaveError, UnsupportedTypeError
from nestsave.tensors import libraries
from nestsave.tensors.dtypes import Array
from nestsave.tree import classes, code, optimizers, pytrees, records, registry, split, standins
from nestsave.tree.build import Maker, instance_maker
from nestsave.tree.erase import take_apart
from nestsave.tree.nodes import (
    MAP,
    OMITTED,
    REFUSED,
    SEQUENCE,
    STATE_DICT,
    STATIC,
    TENSOR,
    Parts,
    Static,
    Type,
    put,
    take,
)
from nestsave.tree.paths import Paths

COMPOSITES = ("masked", "sparse", "objects")  # arrays that are stored as several parts
Remake = Callable[[int, list[Any]], Any]  # from a node and its new children


class _Whole(NamedTuple):
    value: Any


def _split_ordered(mapping: Any) -> Parts:
    """The versions that torch hangs on a state dict would be most of its nodes, and are only ever passed back."""
    origin, payload, children = split.splitter(collections.OrderedDict)(mapping)
    if origin == STATE_DICT:
        children = (next(iter(children or ())), _Whole(mapping._metadata))
    return Parts(origin, payload, children)


def splitter(cls: type) -> split.Splitter:
    """A tensor need not have values here: it may be abstract, traced, donated or spread over processes."""
    if cls is _Whole:
        return lambda _: Parts(OMITTED)
    if cls is collections.OrderedDict and cls not in registry.BY_CLASS:
        return _split_ordered
    library = "jax" if classes.is_a(cls, "jax", "ShapeDtypeStruct") else libraries.library_of(cls)
    if library not in ("torch", "jax") or cls in registry.BY_CLASS:
        return split.splitter(cls)
    origin, usual = Type(TENSOR, library), split.splitter(cls)
    if library == "jax":
        return lambda tensor: tuple.__new__(Parts, (origin, tensor, None))
    strided = sys.modules["torch"].strided
    return lambda tensor: tuple.__new__(Parts, (origin, tensor, None)) if tensor.layout is strided else usual(tensor)


def is_tensor(origin: Type) -> bool:
    """A long string is stored as a tensor, but is none."""
    return origin.core == TENSOR and origin.kind != libraries.PYTHON


def is_ordinary(cls: type) -> bool:
    """Whether a class of torch tensors is nothing but values in memory."""
    torch = sys.modules["torch"]
    return cls is torch.Tensor or cls is torch.nn.Parameter


class Live:
    def __init__(self, root: Any, splitter: Callable[[type], split.Splitter] = splitter) -> None:
        found: dict[int, Any] = {}
        self.tree = tree = take_apart(root, splitter, found, everything=True)
        self.paths = Paths(tree)
        self.objects = objects = tree.payloads.copy()
        put(objects, list(found), found.values())
        for node in tree.where(lambda origin: origin in (STATIC, OMITTED, REFUSED)):
            if type(objects[node]) in (Static, _Whole):
                objects[node] = objects[node].value
            if tree.type(node) == REFUSED and not isinstance(error := tree.payloads[node].error, NestsaveError):
                error.add_note(f"while looking at {self.paths.describe(node)}")
                raise error
        self._makers: dict[tuple[int, type], Maker | None] = {}

    def __getitem__(self, node: int) -> Any:
        return self.objects[node]

    @cached_property
    def atoms(self) -> list[int]:
        """The containers that are only ever replaced as a whole."""
        found = self.tree.where(lambda origin: origin.kind in ("code", "static", "partial", *COMPOSITES))
        return [node for node in found if self.tree.is_fixed(node) or self.is_composite(node)]

    @cached_property
    def exposed(self) -> Array:
        """A mask of the nodes that are inside no atom."""
        return ~self.tree.inside(self.atoms)

    @cached_property
    def _opened(self) -> list[int]:
        atoms = set(self.atoms)
        containers = itertools.compress(self.tree.containers, self.exposed[self.tree.containers].tolist())
        return [node for node in containers if node not in atoms]

    def is_composite(self, node: int) -> bool:
        return self.tree.type(node).kind in COMPOSITES and not self.is_stand_in(node)

    def is_stand_in(self, node: int) -> bool:
        return records.origin_of(type(self[node])) is not None

    def is_tensor(self, node: int) -> bool:
        return is_tensor(self.tree.type(node))

    def tie(self, node: int) -> Hashable:
        """Equal for tensors that change together. A JAX array never changes, but a Flax variable around it does."""
        tensor, library = self[node], self.tree.type(node).kind
        if library == "torch":
            return optimizers.view_of(tensor)
        if library == "jax":
            return id(self[node - 1]) if node and self.tree.type(node - 1).kind == "variable" else (node,)
        return (library, *libraries.adapter(library).identities([tensor])) if tensor.size else (node,)

    def ties(self, nodes: list[int]) -> dict[int, int]:
        """For each of some ascending tensor nodes that is tied to another of them, the first of those."""
        groups = collections.defaultdict(list)
        for node in self._maybe_tied(nodes):
            groups[self.tie(node)].append(node)
        return {node: group[0] for group in groups.values() if len(group) > 1 for node in group}

    def _maybe_tied(self, nodes: list[int]) -> list[int]:
        """An address rules most tensors out, in a tenth of the time of `tie`."""
        found = []
        for library in {origin.kind for origin in self.tree.schema if is_tensor(origin)}:
            is_own = self.tree.mask(lambda origin: origin[:2] == (TENSOR, library))  # noqa: B023
            own = nodes if is_own.sum() == len(self.tree.tensors) else [node for node in nodes if is_own[node]]
            if len(set(places := _places(take(self.objects, own), library))) < len(own):
                counts = collections.Counter(places)
                found += [node for node, place in zip(own, places) if counts[place] > 1]
        return found

    def rebuilt(self, leaves: Mapping[int, Any], root: int = 0, special: Mapping[str, Remake] = {}) -> Any:
        """New containers, with `leaves` in place of those nodes. `special` makes the containers of some kinds."""
        tree, ends = self.tree, self.tree.ends
        if root in leaves:
            return leaves[root]
        made = list(map(leaves.get, range(root, ends[root]), self.objects[root : ends[root]]))
        containers, done = [], 0
        for node in tree.among(self._opened, root):
            if node >= done and node in leaves:
                done = ends[node]
            elif node >= done:
                containers.append(node)
        with collector.paused():
            for node in reversed(containers):
                if ends[node] - node - 1 == tree.arity(node):
                    children = made[node + 1 - root : ends[node] - root]
                else:
                    children = [made[child - root] for child in tree.children(node)]
                made[node - root] = special.get(tree.type(node).kind, self.remake)(node, children)
        return made[0]

    def remake(self, node: int, children: list[Any]) -> Any:
        """A container of the same class around other children. An object with a state gives only that state."""
        origin, original = self.tree.type(node), self.objects[node]
        cls = type(original)
        if origin.core == SEQUENCE:
            return cls(children)
        if origin.core == MAP:
            return cls(zip(original, children))
        if records.origin_of(cls) is not None:
            return standins.container(origin, children)
        if origin.kind in _REMAKERS:
            return _REMAKERS[origin.kind](original, *children)
        if (key := (self.tree.types[node], cls)) not in self._makers:
            self._makers[key] = instance_maker(cls, origin)
        if (make := self._makers[key]) is None or (made := make(*children)) is None:
            raise UnsupportedTypeError(
                f"cannot make a new {code.name_of(cls)} for {self.paths.describe(node)}; see nestsave.register"
            )
        return made


def _places(tensors: list[Any], library: str) -> list[Hashable]:
    """Keys that are equal for tied tensors, and maybe for others."""
    if library == "numpy":
        return libraries.adapter(library).identities(tensors)
    if library == "torch" and all(map(is_ordinary, set(map(type, tensors)))):
        with suppress(RuntimeError):  # one has no storage of its own
            return list(map(sys.modules["torch"].Tensor.data_ptr, tensors))
    return [None] * len(tensors)


_REMAKERS: dict[str, Callable[..., Any]] = {
    "state": lambda _, state: state,
    "registered": lambda old, state: registry.BY_CLASS[type(old)].from_state(state),
    "slice": lambda _, *parts: slice(*parts),
    "deque": lambda old, items, _: collections.deque(items, old.maxlen),
    "defaultdict": lambda old, items, _: collections.defaultdict(old.default_factory, items),
    "flax": lambda old, contents: type(old)(contents),
    "variable": lambda old, value, metadata: type(old).from_metadata(value, metadata),
    "keyed": lambda old, *children: pytrees.with_children(old, list(children[:-1])),
    "partial": lambda old, function, args, keywords: functools.partial.__new__(type(old), function, *args, **keywords),
}
