"""Facts about a file's nodes, for people and for JSON. No tensor data is read."""

import bisect
import collections
import itertools
import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

from nestsave.checkpoint import Checkpoint
from nestsave.packing import parsing
from nestsave.store.index import Form
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import counted, plain, size
from nestsave.tree import paths, values
from nestsave.tree.nodes import LEAVES, MAP, OMITTED, SEQUENCE, STATIC, TENSOR, VALUE, Tree
from nestsave.tree.paths import Paths
from nestsave.tree.standins import Opaque

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 72
_INLINE_NODES = 12
_JSON_DEPTH = 100
_LONGEST_INTEGER = 10_000  # bits; Python refuses to print much longer ones


@dataclass(frozen=True)
class Totals:
    """Tied tensors count once."""

    tensors: int
    parameters: int
    nbytes: int
    dtypes: dict[str, int]  # parameters of each

    def brief(self) -> str:
        return f"{counted(self.tensors, 'tensor')}, {counted(self.parameters, 'parameter')}, {size(self.nbytes)}"

    def as_json(self) -> dict[str, Any]:
        return {"tensors": self.tensors, "parameters": self.parameters, "bytes": self.nbytes, "dtypes": self.dtypes}


class Forms(NamedTuple):
    """The dtype and shape of each numbered tensor."""

    distinct: list[Form]
    numbers: Array

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.reader.index.forms, checkpoint.reader.index.tensor_forms)

    def form(self, tensor: int) -> Form:
        return self.distinct[self.numbers[tensor]]

    def text(self, tensor: int) -> str:
        dtype, shape = self.form(tensor)
        return f"{plain(dtypes.label(dtype), 60)} {shape}"


class Summary:
    """The subtree of a file at one node."""

    def __init__(self, finder: Paths, forms: Forms, root: int) -> None:
        self.root, self.tree, self.paths, self._forms = root, finder.tree, finder, forms
        self._nodes = self.tree.among(self.tree.tensors, root)
        self._first = {self.tree.payloads[node]: node for node in reversed(self._nodes)}
        sizes = list(map([form.nbytes for form in forms.distinct].__getitem__, forms.numbers.tolist()))
        own = (sizes[self.tree.payloads[node]] if self.tie(node) is None else 0 for node in self._nodes)
        self._bytes_before = list(itertools.accumulate(own, initial=0))

    def form(self, node: int) -> Form:
        return self._forms.form(self.tree.payloads[node])

    def form_text(self, node: int) -> str:
        return self._forms.text(self.tree.payloads[node])

    def tie(self, node: int) -> int | None:
        """The earlier node of the same tensor."""
        first = self._first[self.tree.payloads[node]]
        return None if first == node else first

    def below(self, node: int) -> tuple[int, int]:
        """How many tensors a subtree has, and their bytes."""
        low, high = (bisect.bisect_left(self._nodes, at) for at in (node, self.tree.ends[node]))
        return high - low, self._bytes_before[high] - self._bytes_before[low]

    def arrays(self) -> list[int]:
        """The first node of each tensor, without long strings and bytes."""
        return sorted(node for node in self._first.values() if self.tree.type(node).kind != libraries.PYTHON)

    def totals(self) -> Totals:
        arrays = [self.tree.payloads[node] for node in self.arrays()]
        parameters: collections.Counter[str] = collections.Counter()
        for form, count in collections.Counter(self._forms.numbers[arrays].tolist()).items():
            dtype, shape = self._forms.distinct[form]
            parameters[dtypes.label(dtype)] += count * math.prod(shape)
        return Totals(len(arrays), parameters.total(), self._bytes_before[-1], dict(parameters.most_common()))

    def entries(self, depth: int | None) -> Iterator[tuple[int, dict[str, Any]]]:
        """Each node with a JSON object for it, in tree order."""
        trail = [paths.join(self.paths.of(self.root) or ())]
        yield self.root, self._entry(self.root, trail[0], 0)
        for level, step, node in self.paths.walk(self.root, depth):
            if level <= _JSON_DEPTH:
                trail[level:] = [
                    f"{trail[level - 1]}/{paths.text(step)}" if level > 1 or trail[0] else paths.text(step)
                ]
            path = trail[level] if level <= _JSON_DEPTH else None
            yield node, self._entry(node, path, level) | {"key": paths.text(step)}

    def _entry(self, node: int, path: str | None, depth: int) -> dict[str, Any]:
        content = self.tree.content(node)
        origin = self.tree.type(content)
        entry: dict[str, Any] = {"path": path, "depth": depth, "kind": origin.core, "type": type_name(self.tree, node)}
        if origin.core == VALUE:
            return entry | {"value": json_value(self.paths, content)}
        if origin.core != TENSOR:
            return entry | dict(zip(("tensors", "bytes"), self.below(node)))
        form, tie = self.form(content), self.tie(content)
        entry |= {"library": origin.kind, "dtype": dtypes.label(form.dtype), "shape": form.shape, "bytes": form.nbytes}
        return entry if tie is None else entry | {"tied_to": self.paths.describe(tie)}


def type_name(tree: Tree, node: int) -> str:
    while tree.type(node) == STATIC:
        node += 1
    origin = tree.type(node)
    if origin.core == TENSOR:
        return origin.name.partition("+")[0] if origin.name not in ("", "grad", "weak") else "tensor"
    return type(tree.payloads[node]).__name__ if tree.types[node] == 0 else origin.short_name


def value_text(tree: Tree, node: int) -> str:
    """A short repr of a leaf, made without any code of the user's."""
    origin, payload = tree.type(node), tree.payloads[node]
    if origin == OMITTED:
        return "(left out)"
    if origin.kind == "unreadable":
        return f"(unreadable: {plain(str(payload), 400)})"
    if origin.name in values.GENERATORS or (origin.name in ("builtins.set", "builtins.frozenset") and payload):
        return origin.short_name if origin.name in values.GENERATORS else f"set of {len(payload):,}"
    with parsing("a value in /nodes"):
        is_foreign = origin.kind == "enum" or origin.name.startswith(("torch.", "jax."))
        value = Opaque(origin, payload) if is_foreign else values.build(origin, payload)
        if type(value) is int and value.bit_length() > _LONGEST_INTEGER:
            return f"an int of {value.bit_length():,} bits"
        return plain(_SHORT.repr(value[:100] if type(value) is bytes else value))


def inline_text(finder: Paths, node: int) -> str | None:
    """A value, or a small built-in container of values, on one line."""
    tree = finder.tree
    while tree.type(node) == STATIC:
        node += 1
    origin = tree.type(node)
    if origin.core == VALUE:
        return value_text(tree, node)
    if origin.core not in (SEQUENCE, MAP) or tree.ends[node] - node > _INLINE_NODES:
        return None
    texts = []
    for step, child in finder.entries(node):
        if (inner := inline_text(finder, child)) is None:
            return None
        texts.append(f"{plain(paths.text(step))}: {inner}" if origin.core == MAP else inner)
    opening, closing = "{}" if origin.core == MAP else "()" if origin.kind == "tuple" else "[]"
    text = f"{opening}{', '.join(texts)}{',' * (closing == ')' and len(texts) == 1)}{closing}"
    return text if len(text) <= _SHORT.maxother else None


def json_value(finder: Paths, node: int, depth: int = 0) -> Any:
    """A subtree without tensors. What JSON cannot hold becomes its repr."""
    tree = finder.tree
    node = tree.content(node)
    origin, payload = tree.type(node), tree.payloads[node]
    if origin.core in LEAVES:
        if origin.name == "numpy.scalar":
            with parsing("a value in /nodes"):
                payload = values.build(origin, payload).item()
        elif tree.types[node] != 0:
            return value_text(tree, node)
        fits = type(payload) in (type(None), bool, str) or (type(payload) is float and math.isfinite(payload))
        fits = fits or (type(payload) is int and payload.bit_length() <= _LONGEST_INTEGER)
        return payload if fits else value_text(tree, node)
    if depth >= _JSON_DEPTH:
        return "…"
    pairs = [(paths.text(step), json_value(finder, child, depth + 1)) for step, child in finder.entries(node)]
    return [value for _, value in pairs] if origin.core == SEQUENCE else dict(pairs)
