"""A tree that remembers its objects, so that it can be made again around other leaves."""

import collections
import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, NamedTuple

from nestsave.errors import NestsaveError, UnsupportedTypeError
from nestsave.tensors import libraries, numpy_adapter
from nestsave.tree import classes, code, optimizers, pytrees, records, registry, split, standins
from nestsave.tree.build import instance_maker
from nestsave.tree.erase import take_apart
from nestsave.tree.nodes import LEAVES, MAP, OMITTED, REFUSED, SEQUENCE, STATE_DICT, TENSOR, Parts, Static, Type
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


def _splitter(cls: type) -> split.Splitter:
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
        return lambda tensor: Parts(origin, tensor)
    strided = sys.modules["torch"].strided
    return lambda tensor: Parts(origin, tensor) if tensor.layout is strided else usual(tensor)


class Live:
    def __init__(self, root: Any) -> None:
        self._objects: dict[int, Any] = {}
        self.tree = take_apart(root, _splitter, self._objects, everything=True)
        self.paths = Paths(self.tree)
        for node in self.tree.where(REFUSED.__eq__):
            if not isinstance(error := self.tree.payloads[node].error, NestsaveError):
                error.add_note(f"while looking at {self.paths.describe(node)}")
                raise error

    def __getitem__(self, node: int) -> Any:
        value = self._objects.get(node, self.tree.payloads[node])
        return value.value if type(value) in (Static, _Whole) else value

    def is_atom(self, node: int) -> bool:
        """Whether a node is only ever replaced as a whole."""
        return self.tree.type(node).core in LEAVES or self.tree.is_fixed(node) or self.is_composite(node)

    def is_composite(self, node: int) -> bool:
        return self.tree.type(node).kind in COMPOSITES and not self.is_stand_in(node)

    def is_stand_in(self, node: int) -> bool:
        return records.origin_of(type(self[node])) is not None

    def is_tensor(self, node: int) -> bool:
        origin = self.tree.type(node)
        return origin.core == TENSOR and origin.kind != libraries.PYTHON

    def walk(self, root: int, stop: Callable[[int], bool]) -> Iterator[tuple[int, bool]]:
        """Each node in tree order, and whether the walk stops at it: at an atom, or where `stop` says."""
        node, ends = root, self.tree.ends
        while node < ends[root]:
            last = stop(node) or self.is_atom(node)
            yield node, last
            node = ends[node] if last else node + 1

    def tie(self, node: int) -> Hashable:
        """Equal for tensors that change together. A JAX array never changes, but a Flax variable around it does."""
        tensor, library = self[node], self.tree.type(node).kind
        if library == "torch":
            return optimizers.view_of(tensor)
        if library == "jax":
            return id(self[node - 1]) if node and self.tree.type(node - 1).kind == "variable" else (node,)
        adapter = numpy_adapter if library == "numpy" else libraries.adapter(library)
        return (library, *adapter.identities([tensor])) if tensor.size else (node,)

    def rebuilt(self, leaves: Mapping[int, Any], root: int = 0, special: Mapping[str, Remake] = {}) -> Any:
        """New containers, with `leaves` in place of those nodes. `special` makes the containers of some kinds."""
        stack: list[Any] = []
        for node, last in reversed(list(self.walk(root, leaves.__contains__))):
            if last:
                stack.append(leaves[node] if node in leaves else self[node])
                continue
            first = len(stack) - self.tree.arity(node)
            stack[first:] = (special.get(self.tree.type(node).kind, self.remake)(node, stack[first:][::-1]),)
        return stack[0]

    def remake(self, node: int, children: list[Any]) -> Any:
        """A container of the same class around other children. An object with a state gives only that state."""
        origin, original = self.tree.type(node), self[node]
        cls = type(original)
        if origin.core == SEQUENCE:
            return cls(children)
        if origin.core == MAP:
            return cls(zip(original, children))
        if self.is_stand_in(node):
            return standins.container(origin, children)
        if origin.kind in _REMAKERS:
            return _REMAKERS[origin.kind](original, *children)
        make = instance_maker(cls, origin)
        if make is None or (made := make(*children)) is None:
            raise UnsupportedTypeError(
                f"cannot make a new {code.name_of(cls)} for {self.paths.describe(node)}; see nestsave.register"
            )
        return made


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
