"""An erased tree: a schema of distinct types, and for each node in pre-order a type and a payload."""

import array
import bisect
import collections
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nestsave.tensors.dtypes import Array

# The core of a type is all that a reader in any language needs. It fixes the payload and the children:
VALUE = "value"  # the value itself; no children
TENSOR = "tensor"  # a row of the index (or, before a save, the tensor); no children
SEQUENCE = "sequence"  # the number of children
MAP = "map"  # a key for each child
RECORD = "record"  # nothing; a child for each field, then for each attribute
BOX = "box"  # like a record, but the first child adds no step to a path
LEAVES = (VALUE, TENSOR)
CORES = (*LEAVES, SEQUENCE, MAP, RECORD, BOX)
_FEW = 8
SCALARS = frozenset((type(None), bool, int, float, str, bytes))


class Type(NamedTuple):
    core: str
    kind: str
    name: str = ""
    fields: tuple[str, ...] = ()
    attributes: tuple[str, ...] = ()

    @property
    def short_name(self) -> str:
        if self.kind == "record":
            return self.name
        return self.name.rpartition(":")[2].rpartition(".")[2] or self.kind


PLAIN = Type(VALUE, "plain")
NDARRAY = Type(TENSOR, "numpy")
DICT, ORDERED_DICT = Type(MAP, "dict"), Type(MAP, "OrderedDict")
LIST, TUPLE = Type(SEQUENCE, "list"), Type(SEQUENCE, "tuple")
OMITTED = Type(VALUE, "omitted")  # what `select` left out
STATIC = Type(BOX, "static", "", ("value",))
STATE_DICT = Type(BOX, "subclass", "collections:OrderedDict", ("value",), ("_metadata",))  # a torch module's
REFUSED = Type(VALUE, "refused")  # never in a file: the payload is a `Refusal`


class Parts(NamedTuple):
    """One object, taken apart by one level."""

    type: Type
    payload: Any = None
    children: Collection[Any] | None = None


@dataclass(frozen=True)
class Static:
    """Marks a child as describing its parent, like a static field of a JAX pytree node."""

    value: Any


def _as_slice(nodes: list[int]) -> slice | None:
    """The tensors of a flat state dict are neighbours, and a slice moves them ten times as fast as a loop."""
    return slice(nodes[0], nodes[-1] + 1) if nodes and nodes[-1] - nodes[0] == len(nodes) - 1 else None


def take(column: list[Any], nodes: list[int]) -> list[Any]:
    """The entries of some ascending nodes."""
    return column[run] if (run := _as_slice(nodes)) else list(map(column.__getitem__, nodes))


def put(column: list[Any], nodes: list[int], entries: Iterable[Any]) -> None:
    if run := _as_slice(nodes):
        column[run] = entries
    else:
        collections.deque(map(column.__setitem__, nodes, entries), 0)


@dataclass(frozen=True)
class Tree:
    schema: list[Type]  # starts with PLAIN
    types: list[int]
    payloads: list[Any]

    def type(self, node: int) -> Type:
        return self.schema[self.types[node]]

    def where(self, test: Callable[[Type], object]) -> list[int]:
        return self.mask(test).nonzero()[0].tolist()

    def mask(self, test: Callable[[Type], object]) -> Array:
        return np.array([bool(test(entry)) for entry in self.schema]).take(self.type_column)

    @cached_property
    def type_column(self) -> Array:
        if len(self.schema) <= 256:  # several times as fast
            return np.frombuffer(bytearray(self.types), np.uint8)
        return np.asarray(array.array("I", self.types))

    @cached_property
    def containers(self) -> list[int]:
        return self.where(lambda entry: entry.core not in LEAVES)

    @cached_property
    def tensors(self) -> list[int]:
        return self.where(lambda entry: entry.core == TENSOR)

    def tensor_numbers(self) -> Array:
        return np.fromiter(take(self.payloads, self.tensors), np.int64, len(self.tensors))

    def arity(self, node: int) -> int:
        core, _, _, fields, attributes = self.schema[self.types[node]]
        if core == SEQUENCE:
            return self.payloads[node]
        return len(self.payloads[node]) if core == MAP else len(fields) + len(attributes)

    @cached_property
    def arities(self) -> Array:
        """`arity` of every node."""
        arities = np.array([len(entry.fields) + len(entry.attributes) for entry in self.schema]).take(self.type_column)
        sequences, maps = self.where(lambda entry: entry.core == SEQUENCE), self.where(lambda entry: entry.core == MAP)
        arities[sequences] = take(self.payloads, sequences)
        arities[maps] = list(map(len, take(self.payloads, maps)))
        return arities

    @cached_property
    def ends(self) -> list[int]:
        """For each node, the first node after its subtree."""
        ends, later = list(range(1, len(self.types) + 1)), len(self.types)
        for node, arity in zip(reversed(self.containers), self.arities[self.containers][::-1].tolist()):
            end = node + 1
            if end + arity <= later:  # all its children are leaves
                end += arity
            else:
                for _ in range(arity):
                    end = ends[end]
            ends[node], later = end, node
        return ends

    def children(self, node: int) -> list[int]:
        ends, children = self.ends, []
        child = node + 1
        if ends[node] - child > _FEW and ends[node] - child == self.arity(node):
            return list(range(child, ends[node]))
        while child < ends[node]:
            children.append(child)
            child = ends[child]
        return children

    @cached_property
    def parents(self) -> list[int]:
        parents = [-1] * len(self.types)
        for node in self.containers:
            for child in self.children(node):
                parents[child] = node
        return parents

    @cached_property
    def bookkeeping(self) -> set[int]:
        """What containers hold beside their contents that is neither data nor worth a line in a report."""
        found = set(self.where(lambda origin: origin.kind == "mirror"))
        for node in self.where(lambda origin: origin.core == BOX and origin.kind in ("state", "deque", "defaultdict")):
            found.update(self.children(node)[1:])
        return found | {self.children(node)[1] for node in self.where(STATE_DICT.__eq__)}

    def among(self, nodes: list[int], root: int) -> list[int]:
        """Those of some sorted nodes that are in a subtree."""
        return nodes[bisect.bisect_left(nodes, root) : bisect.bisect_left(nodes, self.ends[root])]

    def has_any(self, nodes: list[int], root: int) -> bool:
        """Whether any of some sorted nodes is in a subtree."""
        return bisect.bisect_left(nodes, root) < bisect.bisect_left(nodes, self.ends[root])

    def inside(self, roots: list[int]) -> Array:
        """A mask of the nodes that are below any of these."""
        depths = np.zeros(len(self.types) + 1, np.int64)
        depths[1:][roots] = 1
        np.subtract.at(depths, list(map(self.ends.__getitem__, roots)), 1)
        return depths[:-1].cumsum() > 0

    def content(self, node: int) -> int:
        """The node inside any boxes."""
        while self.type(node).core == BOX:
            node += 1
        return node

    def is_fixed(self, node: int) -> bool:
        """Whether a node is code or a static field, which belong to a program rather than to its state."""
        kind = self.type(node).kind
        return kind in ("code", "static") or (kind == "partial" and not self.has_any(self.tensors, node))

    def is_wrapped(self, node: int) -> bool:
        """Whether a node is the plain contents of a container of another class, such as a deque."""
        return node > 0 and self.type(node - 1).kind in ("subclass", "defaultdict", "deque")

    def subtree(self, node: int) -> "Tree":
        if node == 0:
            return self
        return Tree(self.schema, self.types[node : self.ends[node]], self.payloads[node : self.ends[node]])
