"""What the writers of other formats share: naming the leaves, refusing what does not fit, and moving the bytes."""

import collections
import io
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from nestsave import limits
from nestsave.errors import UnsupportedTypeError
from nestsave.formats.interface import Export
from nestsave.packing import parsing
from nestsave.store import files
from nestsave.store.workers import Scratch, crew
from nestsave.tensors import libraries, source
from nestsave.tensors.source import PIECE, Source, whole
from nestsave.text import counted, listing, plain
from nestsave.tree import paths, values
from nestsave.tree.build import build
from nestsave.tree.nodes import OMITTED, RECORD, STATIC, TENSOR, VALUE, Tree
from nestsave.tree.paths import Paths

_DEEPEST = 200
_LISTED = 8
SPARSE = "a sparse tensor"
NOT_A_VALUE: Any = object()


class Leaf(NamedTuple):
    """A tensor, a value or an empty container."""

    steps: tuple[Any, ...]
    node: int
    kind: str  # for a message
    tensor: Source | None = None
    value: Any = NOT_A_VALUE

    def name(self, separator: str) -> str:
        return separator.join(map(paths.text, self.steps)) if self.steps else "value"


def data_entries(finder: Paths, node: int) -> list[tuple[Any, int]]:
    """A container's entries, without those that only describe it, such as torch's `_metadata` or a static field."""
    tree = finder.tree
    content = tree.content(node)
    own = len(tree.type(content).fields) if tree.type(content).core == RECORD else len(tree.children(content))
    return [
        (step, child)
        for at, (step, child) in enumerate(finder.entries(node))
        if (at < own and tree.type(child) != STATIC) or tree.has_any(tree.tensors, child)
    ]


def leaves(export: Export) -> list[Leaf]:
    tree = export.contents.tree
    finder, found, skipped = Paths(tree), [], []
    pending: list[tuple[tuple[Any, ...], int]] = [((), 0)]
    while pending:
        steps, node = pending.pop()
        if tree.type(node).core == TENSOR:
            found.append(_leaf(export, tree, steps, node))
            continue
        if tree.type(content := tree.content(node)).kind == "sparse":
            found.append(Leaf(steps, content, SPARSE))
            continue
        entries = data_entries(finder, node)
        kept = {child for _, child in entries}
        skipped += [
            (*steps, step)
            for step, child in finder.entries(node)
            if child not in kept and step != "_metadata" and tree.type(child) != OMITTED
        ]
        limits.check("the depth of a tree for another format", len(steps) + bool(entries), _DEEPEST)
        pending += [((*steps, step), child) for step, child in reversed(entries)]
        if tree.type(content) != OMITTED and (tree.type(content).core in (TENSOR, VALUE) or (steps and not entries)):
            found.append(_leaf(export, tree, steps, content))
    if skipped:
        export.losses.append(f"static fields and attributes are left out: {_listing(skipped)}")
    return found


def _listing(found: list[tuple[Any, ...]]) -> str:
    return listing([plain(paths.join(steps)) for steps in found[:5]], total=len(found))


def _leaf(export: Export, tree: Tree, steps: tuple[Any, ...], node: int) -> Leaf:
    origin, payload = tree.type(node), tree.payloads[node]
    if origin.core == VALUE:
        with parsing("a value in /nodes"):
            value = values.build(origin, payload)
        return Leaf(steps, node, "None" if value is None else type(value).__name__, value=value)
    if origin.core != TENSOR:
        return Leaf(steps, node, f"empty {origin.short_name}")
    if origin.kind != libraries.PYTHON:
        return Leaf(steps, node, "tensor", export.contents.sources[payload])
    (text,) = libraries.adapter(origin.kind).dress([whole(export.contents.sources[payload])], origin.name)
    return Leaf(steps, node, origin.name, value=text)


def check(export: Export, name: str, found: list[Leaf], objection: Callable[[Leaf], str | None]) -> None:
    """Refuse the export if the format called `name` objects to any leaf."""
    refused = [(leaf, reason) for leaf in found if (reason := objection(leaf))]
    if not refused:
        return
    shown = [f"{plain(paths.join(leaf.steps)) or 'the root'} ({plain(why)})" for leaf, why in refused[:_LISTED]]
    patterns = _exclusions([leaf for leaf, _ in refused], found)
    hint = f"select={patterns!r}" if 0 < len(patterns) <= _LISTED else "select"
    if patterns and all(leaf.tensor is None and leaf.kind != SPARSE for leaf, _ in refused):
        hint = f"tensors_only=True, or {hint}" if len(patterns) <= _LISTED else "tensors_only=True"
    error = UnsupportedTypeError(
        f"{name} cannot hold {counted(len(refused), 'value')}: {listing(shown, _LISTED, len(refused))}."
        f" Convert to .nest, or leave {'it' if len(refused) == 1 else 'them'} out with {plain(hint, None)}."
    )
    vars(error).update(filename=export.place.name, paths=[paths.join(leaf.steps) for leaf, _ in refused])
    error.args = (f"{export.place.name}: {error}",)
    raise error


def _exclusions(refused: list[Leaf], found: list[Leaf]) -> list[str]:
    """A few patterns that leave out just these leaves."""
    nodes = {leaf.node for leaf in refused}
    kept = [leaf.steps for leaf in found if leaf.node not in nodes]
    names = {paths.text(step) for steps in kept for step in steps}
    prefixes = {steps[:count] for steps in kept for count in range(1, len(steps))}
    groups: dict[str, set[str]] = collections.defaultdict(set)
    for leaf in refused if kept else ():
        counts = range(1, len(leaf.steps) + 1)
        steps = next((leaf.steps[:count] for count in counts if leaf.steps[:count] not in prefixes), leaf.steps)
        last = paths.text(steps[-1])
        groups[paths.join(steps) if last in names else f"**/{last}"].add(paths.join(steps))
    return [f"!{pattern if len(exact) > 1 else min(exact)}" for pattern, exact in groups.items()]


def dotted(export: Export, name: str, objection: Callable[[Leaf], str | None]) -> dict[str, Leaf]:
    """The leaves by their names in a format that has neither nesting nor ties."""
    found = leaves(export)
    names = {leaf.node: leaf.name(".") for leaf in found}
    uses, are_text = collections.Counter(names.values()), is_text("".join(names.values()))

    def objects(leaf: Leaf) -> str | None:
        if uses[dotted_name := names[leaf.node]] > 1:
            return f"another path also becomes {dotted_name}"
        return objection(leaf) or (None if are_text or is_text(dotted_name) else "its name is not valid text")

    check(export, name, found, objects)
    first: dict[int, Leaf] = {}
    tensors = (leaf for leaf in found if leaf.tensor is not None)
    if copies := [leaf.steps for leaf in tensors if first.setdefault(id(leaf.tensor), leaf) is not leaf]:
        export.losses.append(f"{name} has no ties, so these are stored as copies: {_listing(copies)}")
    return dict(zip(names.values(), found))


def is_text(text: str) -> bool:
    """Whether C and UTF-8 can both hold a string."""
    return "\0" not in text and (text.isascii() or not any("\ud800" <= letter <= "\udfff" for letter in text))


def metadata(export: Export, name: str, encode: Callable[[Any], Any] = lambda _: None) -> dict[str, Any]:
    """The entries of the metadata that `encode` does not answer with None. The rest are noted as lost."""
    entries = build(export.contents.metadata, [])
    encoded = {key: encode(value) for key, value in entries.items() if type(key) is str and key and is_text(key)}
    kept = {key: value for key, value in encoded.items() if value is not None}
    if lost := [(key,) for key in entries if key not in kept]:
        export.losses.append(f"{name} cannot hold this metadata, which is left out: {_listing(lost)}")
    return kept


@dataclass(slots=True)
class _Run:
    """A piece of one tensor, or several whole ones that follow one another in the file."""

    offset: int  # of the first tensor
    tensors: list[Source]
    start: int
    length: int


def _runs(placed: list[tuple[int, Source]]) -> list[_Run]:
    runs, end = list[_Run](), None
    for offset, tensor in placed:
        if offset == end and runs[-1].length + tensor.nbytes <= PIECE:
            runs[-1].tensors.append(tensor)
            runs[-1].length += tensor.nbytes
            end += tensor.nbytes
        elif tensor.nbytes:
            step = max(PIECE // tensor.dtype.itemsize, 1) * tensor.dtype.itemsize
            runs += [_Run(offset, [tensor], at, min(step, tensor.nbytes - at)) for at in range(0, tensor.nbytes, step)]
            end = offset + tensor.nbytes if tensor.nbytes <= step else None
    return runs


def write_tensors(export: Export, file: io.FileIO, placed: list[tuple[int, Source]], *, durable: bool = True) -> None:
    """Stream each tensor to its offset, on several threads. The caller tells the meter what to expect."""

    def work(number: int, run: _Run) -> None:
        offset, tensors, start, length = run.offset, run.tensors, run.start, run.length
        out = scratch.take("piece", length)
        if len(tensors) == 1:
            source.fill(tensors[0], start, out)
        else:
            source.fill_all(tensors, out)
        files.write(file, offset + start, out)
        if durable and export.options.durable and length > PIECE // 2:
            files.start_writeback(file, offset + start, length)
        export.meter.advance(length)

    scratch = Scratch()
    crew(_runs(placed), sum(tensor.nbytes for _, tensor in placed), export.options.threads).run(work)
