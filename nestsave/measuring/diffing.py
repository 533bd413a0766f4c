"""Compare two checkpoints path by path."""

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nestsave.describing.summary import type_name, value_text
from nestsave.formats.exporting import data_entries
from nestsave.measuring.numerics import is_numeric, numbers
from nestsave.opening import Opened
from nestsave.packing import pack
from nestsave.progress import Meter
from nestsave.store.workers import crew
from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array
from nestsave.tensors.source import PIECE, Source, pieces
from nestsave.text import plain
from nestsave.tree import paths, values
from nestsave.tree.nodes import LEAVES, OMITTED, TENSOR, VALUE, Tree
from nestsave.tree.paths import Paths

ADDED, REMOVED, CHANGED = "added", "removed", "changed"


@dataclass
class Distance:
    """How far the new numbers are from the old. The largest changes are those among finite numbers."""

    elements: int = 0
    changed: int = 0
    nonfinite: int = 0  # changed elements that are, or were, NaN or infinite
    max_abs: float | None = None
    max_rel: float | None = None  # as a share of the old value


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

    def members(self, node: int) -> dict[tuple[str, int], int]:
        """Steps are matched by their text, so that a position finds the key `"0"`. A string key goes first."""
        entries = self._paths.entries(node) if self._details else data_entries(self._paths, node)
        seen: collections.Counter[str] = collections.Counter()
        names = {}
        for step, child in sorted(entries, key=lambda entry: type(entry[0]) is not str):
            names[child] = (name := paths.text(step)), seen[name]
            seen[name] += 1
        return {names[child]: child for _, child in entries}

    def core(self, node: int) -> str:
        core = self.tree.type(self.tree.content(node)).core
        return core if core in LEAVES else "container"

    def leaves(self, root: int) -> Iterator[int]:
        pending = [root]
        while pending:
            if members := self.members(node := pending.pop()):
                pending += reversed(members.values())
            if (not members or self.core(node) in LEAVES) and self.tree.type(node) != OMITTED:
                yield node

    def path(self, node: int) -> str:
        return paths.join(self._paths.of(node) or ())

    def payload(self, node: int) -> Any:
        return self.tree.payloads[self.tree.content(node)]

    def text(self, node: int) -> str:
        if self.core(node) == VALUE:
            return value_text(self.tree, self.tree.content(node))
        if self.core(node) != TENSOR:
            return plain(type_name(self.tree, node))
        return self.found.forms.text(self.payload(node))

    def value(self, node: int) -> Any:
        """A plain value or a NumPy scalar; for any other, what the file says of it."""
        origin, payload = self.tree.type(self.tree.content(node)), self.payload(node)
        if origin.kind in ("plain", "omitted") or origin.name in ("numpy.scalar", "builtins.complex"):
            return values.build(origin, payload)
        return [origin.kind, origin.name, payload]

    def pieces(self, tensor: Source, start: int, stop: int, elements: int) -> Iterator[Array]:
        with self.found.explaining():
            yield from pieces(tensor, start, stop, elements)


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
        if left is not None and right is not None and (old.core(left) in LEAVES) == (new.core(right) in LEAVES):
            yield left, right
            ours, theirs = old.members(left), new.members(right)
            pending += [(ours.get(name), theirs.get(name)) for name in reversed(ours | theirs)]
            continue
        yield from ((node, None) for node in (() if left is None else old.leaves(left)))
        yield from ((None, node) for node in (() if right is None else new.leaves(right)))


def _compare(old: _Side, new: _Side, strict: bool, meter: Meter) -> tuple[list[Difference], int]:
    pairs = list(_pairs(old, new))
    both = ((left, right) for left, right in pairs if left is not None and right is not None)
    tensors = {(old.payload(a), new.payload(b)): 0 for a, b in both if old.core(a) == new.core(b) == TENSOR}
    distances = _distances(old, new, list(tensors), meter)
    found, unchanged = [], 0
    for left, right in pairs:
        if left is None or right is None:
            if left is not None:
                found.append(Difference(REMOVED, old.path(left), old.text(left), None))
            if right is not None:
                found.append(Difference(ADDED, new.path(right), None, new.text(right)))
            continue
        core, distance = old.core(left), None
        if core != new.core(right):
            same = False
        elif core == TENSOR:
            numbered = old.payload(left), new.payload(right)
            distance = distances.get(numbered)
            same = distance is not None and not distance.changed and old.text(left) == new.text(right)
        elif core == VALUE:
            before, after = old.value(left), new.value(right)
            same = _same_value(before, after, strict)
            distance = None if same else _value_distance(before, after)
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


def _value_distance(old: Any, new: Any) -> Distance | None:
    if not all(
        isinstance(value, int | float | complex | np.number) and type(value) is not bool for value in (old, new)
    ):
        return None
    arrays = np.array([old]), np.array([new])
    if not all(array.dtype.kind in "iufc" for array in arrays):
        return None
    distance = Distance(1)
    if old != new:
        _add_changes(distance, *arrays)
    return distance


def _distances(old: _Side, new: _Side, pairs: list[tuple[int, int]], meter: Meter) -> dict[tuple[int, int], Distance]:
    """For the pairs of numbered tensors that can be compared element by element."""
    distances, jobs = {}, []
    for left, right in pairs:
        before, after = old.found.forms.form(left), new.found.forms.form(right)
        is_alike = before.dtype == after.dtype
        if before.shape != after.shape or not (is_alike or (is_numeric(before.dtype) and is_numeric(after.dtype))):
            continue
        distances[left, right] = distance = Distance(math.prod(before.shape))
        ours, theirs = old.found.checksums(left), new.found.checksums(right) if is_alike else {}
        runs = [run for run, key in ours.items() if theirs.get(run) != key] if ours else [(0, before.nbytes)]
        if runs and before.nbytes:
            jobs.append((old.found.source(left), new.found.source(right), runs, distance))

    def work(_: int, job: tuple[Source, Source, list[tuple[int, int]], Distance]) -> None:
        before, after, runs, distance = job
        width = before.dtype.itemsize
        step = max(PIECE // width, 1)
        for start, stop in runs:
            span = start // width, stop // width, step
            for ours, theirs in zip(old.pieces(before, *span), new.pieces(after, *span)):
                _add_piece(distance, ours, dtypes.carried(before.dtype), theirs, dtypes.carried(after.dtype))
                meter.advance(len(ours))

    meter.expect(total := sum(stop - start for _, _, runs, _ in jobs for start, stop in runs))
    crew(jobs, total).run(work)
    return distances


def _add_piece(distance: Distance, old: Array, old_type: dtypes.DType, new: Array, new_type: dtypes.DType) -> None:
    if old_type == new_type:
        bits = dtypes.opaque(old_type.itemsize)
        changed = old.view(bits) != new.view(bits)
        if not (count := int(np.count_nonzero(changed))) or not is_numeric(old_type):
            distance.changed += count
            return
        before, after = numbers(old, old_type), numbers(new, new_type)
    else:
        before, after = numbers(old, old_type), numbers(new, new_type)
        changed = (before != after) & ((before == before) | (after == after))
    _add_changes(distance, *((before, after) if changed.all() else (before[changed], after[changed])))


def _add_changes(distance: Distance, old: Array, new: Array) -> None:
    distance.changed += len(old)
    with np.errstate(all="ignore"):
        if not (finite := np.isfinite(old) & np.isfinite(new)).all():
            distance.nonfinite += len(old) - int(np.count_nonzero(finite))
            old, new = old[finite], new[finite]
        if not len(old):
            return
        if np.result_type(old, new).kind in "iu":  # a float would lose a small step between large integers
            change = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
        else:
            change = np.abs(np.subtract(new, old, dtype=np.result_type(old, new, np.float64)))
        share = change / np.abs(old if old.dtype.kind in "fc" else old.astype(np.float64))
    largest = change.max()
    distance.max_abs = max(distance.max_abs or 0, int(largest) if change.dtype.kind == "u" else float(largest))
    distance.max_rel = max(distance.max_rel or 0.0, float(np.fmax.reduce(share, initial=0)))  # 0 to -0 gives NaN
