"""Compare two checkpoints path by path."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nestsave import collector
from nestsave.describing.summary import type_name, value_text
from nestsave.formats.exporting import data_entries
from nestsave.measuring.distances import Distance, between_tensors, between_values
from nestsave.opening import Opened
from nestsave.packing import pack, parsing
from nestsave.progress import Meter
from nestsave.text import plain
from nestsave.tree import paths, values
from nestsave.tree.nodes import BOX, LEAVES, OMITTED, PLAIN, TENSOR, VALUE, Tree, Type
from nestsave.tree.paths import Paths

ADDED, REMOVED, CHANGED = "added", "removed", "changed"
_NUMBERS = (Type(VALUE, "builtin", "numpy.scalar"), Type(VALUE, "builtin", "builtins.complex"))


class Difference(NamedTuple):
    kind: str
    path: str
    old: str | None
    new: str | None
    distance: Distance | None = None
    is_tensor: bool = False


@dataclass
class Differences:
    state: list[Difference] = field(default_factory=list)
    metadata: list[Difference] = field(default_factory=list)
    unchanged: int = 0  # leaves of the state


class _Side:
    def __init__(self, found: Opened, tree: Tree, details: bool) -> None:
        self.found, self.tree, self._paths, self._details = found, tree, Paths(tree), details
        cores = [origin.core if origin.core in LEAVES else "container" for origin in tree.schema]
        self.cores, self.payloads = list(map(cores.__getitem__, tree.types)), tree.payloads.copy()  # through boxes
        for box in reversed(tree.where(lambda origin: origin.core == BOX)):
            self.cores[box], self.payloads[box] = self.cores[box + 1], self.payloads[box + 1]
        self._forms, self._form_texts = found.forms.numbers.tolist(), dict[int, str]()

    def members(self, node: int) -> dict[tuple[str, int], int]:
        """Steps are matched by their text, so that a position finds the key `"0"`. A string key goes first."""
        entries = self._paths.entries(node) if self._details else data_entries(self._paths, node)
        if len(found := {(paths.text(step), 0): child for step, child in entries}) == len(entries):
            return found
        seen: collections.Counter[str] = collections.Counter()
        names = {}
        for step, child in sorted(entries, key=lambda entry: type(entry[0]) is not str):
            names[child] = (name := paths.text(step)), seen[name]
            seen[name] += 1
        return {names[child]: child for _, child in entries}

    def leaves(self, root: int) -> Iterator[int]:
        pending = [root]
        while pending:
            if members := self.members(node := pending.pop()):
                pending += reversed(members.values())
            if (not members or self.cores[node] in LEAVES) and self.tree.type(node) != OMITTED:
                yield node

    def path(self, node: int) -> str:
        return paths.join(self._paths.of(node) or ())

    def text(self, node: int) -> str:
        if self.cores[node] == VALUE:
            return value_text(self.tree, self.tree.content(node))
        if self.cores[node] != TENSOR:
            return plain(type_name(self.tree, node))
        if (form := self._forms[self.payloads[node]]) not in self._form_texts:
            self._form_texts[form] = self.found.forms.text(self.payloads[node])
        return self._form_texts[form]

    def value(self, node: int) -> Any:
        """A plain value or a NumPy scalar; for any other, what the file says of it."""
        origin, payload = self.tree.type(self.tree.content(node)), self.payloads[node]
        if self.tree.types[self.tree.content(node)] == 0:
            return payload
        if origin in (PLAIN, OMITTED) or origin in _NUMBERS:
            with self.found.explaining(), parsing("a value in /nodes"):
                return values.build(origin, payload)
        return [origin.kind, origin.name, payload]


@collector.paused()
def diff(old: Opened, old_tree: Tree, new: Opened, new_tree: Tree, meter: Meter) -> Differences:
    """Metadata and the types of containers count only between files of one format, since formats differ in those."""
    strict, result = old.format == new.format, Differences()
    result.state, result.unchanged = _compare(_Side(old, old_tree, strict), _Side(new, new_tree, strict), strict, meter)
    if strict:
        sides = _Side(old, old.metadata_tree, True), _Side(new, new.metadata_tree, True)
        result.metadata = _compare(*sides, strict, meter)[0]
    return result


def _pairs(old: _Side, new: _Side) -> Iterator[tuple[int | None, int | None]]:
    """The nodes at each path that both have, and the leaves that only one has."""
    pending: list[tuple[int | None, int | None]] = [(0, 0)]
    while pending:
        left, right = pending.pop()
        if left is not None and right is not None and (old.cores[left] in LEAVES) == (new.cores[right] in LEAVES):
            yield left, right
            if old.tree.ends[left] > left + 1 or new.tree.ends[right] > right + 1:
                ours, theirs = old.members(left), new.members(right)
                pending += [(ours.get(name), theirs.get(name)) for name in reversed(ours | theirs)]
            continue
        yield from ((node, None) for node in (() if left is None else old.leaves(left)))
        yield from ((None, node) for node in (() if right is None else new.leaves(right)))


def _compare(old: _Side, new: _Side, strict: bool, meter: Meter) -> tuple[list[Difference], int]:
    pairs = list(_pairs(old, new))
    both = ((left, right) for left, right in pairs if left is not None and right is not None)
    tensors = {(old.payloads[a], new.payloads[b]): 0 for a, b in both if old.cores[a] == new.cores[b] == TENSOR}
    distances = between_tensors(old.found, new.found, list(tensors), meter)
    found, unchanged = [], 0
    for left, right in pairs:
        if left is None or right is None:
            if left is not None:
                found.append(Difference(REMOVED, old.path(left), old.text(left), None))
            if right is not None:
                found.append(Difference(ADDED, new.path(right), None, new.text(right)))
            continue
        core, distance = old.cores[left], None
        if core != new.cores[right]:
            same = False
        elif core == TENSOR:
            numbered = old.payloads[left], new.payloads[right]
            distance = distances.get(numbered)
            same = distance is not None and not distance.changed and old.text(left) == new.text(right)
        elif core == VALUE:
            before, after = old.value(left), new.value(right)
            same = _same_value(before, after, strict)
            distance = None if same else between_values(before, after)
        else:
            same = not strict or old.text(left) == new.text(right)
        if same:
            unchanged += core in LEAVES and old.tree.type(left) != OMITTED
        else:
            found.append(Difference(CHANGED, old.path(left), old.text(left), new.text(right), distance, core == TENSOR))
    return found, unchanged


def _same_value(old: Any, new: Any, strict: bool) -> bool:
    def key(value: Any) -> Any:
        if isinstance(value, np.generic):
            if strict or not isinstance(value.item(), int | float | str | bytes):
                return value.dtype, value.tobytes()
            value = value.item()
        return pack([value.real, value.imag] if type(value) is complex else value)

    return bool(key(old) == key(new))
