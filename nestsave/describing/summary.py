"""Facts about a file's nodes, for people and for JSON. No tensor data is read."""

import bisect
import collections
import functools
import itertools
import math
import reprlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

from nestsave.checkpoint import Checkpoint
from nestsave.packing import pack, parsing
from nestsave.store.index import Form
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import counted, plain, shortened, size
from nestsave.tree import paths, values
from nestsave.tree.nodes import LEAVES, MAP, OMITTED, SEQUENCE, STATIC, TENSOR, VALUE, Tree, Type
from nestsave.tree.paths import Paths
from nestsave.tree.standins import Opaque

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 72
_INLINE_NODES = 12
_JSON_DEPTH = 100
_JSON_TEXT = 1000  # characters of a path or a name, which the file has once and JSON may repeat for each node
_LARGEST_VALUE = 4096  # bytes, past which a value is not built only to be shown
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


class Forms:
    """The dtype and shape of each numbered tensor."""

    def __init__(self, distinct: list[Form], numbers: Array) -> None:
        self.distinct, self.numbers = distinct, numbers
        self._label = functools.cache(lambda dtype: shortened(dtypes.label(dtype), _JSON_TEXT))

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        return cls(checkpoint.reader.index.forms, checkpoint.reader.index.tensor_forms)

    def form(self, tensor: int) -> Form:
        return self.distinct[self.numbers[tensor]]

    def label(self, tensor: int) -> str:
        return self._label(self.form(tensor).dtype)

    def text(self, tensor: int) -> str:
        return f"{plain(self.label(tensor), 60)} {self.form(tensor).shape}"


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
        trail: list[str | None] = [paths.join(self.paths.of(self.root) or ())]
        yield self.root, self._entry(self.root, trail[0], 0)
        for level, step, node in self.paths.walk(self.root, depth):
            key, above = paths.text(step), trail[level - 1]
            is_short = above is not None and level <= _JSON_DEPTH and len(above) + len(key) < _JSON_TEXT
            trail[level:] = [(f"{above}/{key}" if level > 1 or above else key) if is_short else None]
            yield node, self._entry(node, trail[level], level) | {"key": shortened(key, _JSON_TEXT)}

    def _entry(self, node: int, path: str | None, depth: int) -> dict[str, Any]:
        content = self.tree.content(node)
        origin = self.tree.type(content)
        entry: dict[str, Any] = {"path": path, "depth": depth, "kind": origin.core, "type": type_name(self.tree, node)}
        if origin.core == VALUE:
            return entry | {"value": json_value(self.paths, content)}
        if origin.core != TENSOR:
            return entry | dict(zip(("tensors", "bytes"), self.below(node)))
        form, tie = self.form(content), self.tie(content)
        library, label = shortened(origin.kind, _JSON_TEXT), self._forms.label(self.tree.payloads[content])
        entry |= {"library": library, "dtype": label, "shape": form.shape, "bytes": form.nbytes}
        return entry if tie is None else entry | {"tied_to": self.paths.describe(tie)}


def type_name(tree: Tree, node: int) -> str:
    while tree.type(node) == STATIC:
        node += 1
    return type(tree.payloads[node]).__name__ if tree.types[node] == 0 else _type_name(tree.type(node))


@functools.lru_cache(maxsize=256)
def _type_name(origin: Type) -> str:
    if origin.core == TENSOR and origin.name in ("", "grad", "weak"):
        return "tensor"
    return shortened(origin.name.partition("+")[0] if origin.core == TENSOR else origin.short_name, _JSON_TEXT)


def value_text(tree: Tree, node: int) -> str:
    """A short repr of a leaf, made without any code of the user's."""
    origin, payload = tree.type(node), tree.payloads[node]
    if origin == OMITTED:
        return "(left out)"
    if origin.kind == "unreadable":
        return f"(unreadable: {plain(str(payload), 400)})"
    if origin.name in values.GENERATORS:
        return origin.short_name
    if origin.name in ("builtins.set", "builtins.frozenset") and payload and type(payload) is list:
        return f"set of {len(payload):,}"
    if type(payload) is list and (nbytes := len(pack(payload))) > _LARGEST_VALUE:
        return f"{plain(type_name(tree, node))} of {size(nbytes)}"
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
    if origin.core == SEQUENCE:
        return [value for _, value in pairs]
    return dict(pairs) if origin.core == MAP else {shortened(field, _JSON_TEXT): value for field, value in pairs}
