"""A file's tree as lines of text, with repeated siblings folded and the largest parts opened first."""

import heapq
import itertools
import re
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from nestsave.describing.summary import Summary, inline_text, type_name
from nestsave.packing import pack
from nestsave.text import counted, plain
from nestsave.tree import paths
from nestsave.tree.nodes import MAP, SEQUENCE, TENSOR, VALUE

_NUMBER = re.compile(r"([0-9]{1,18})")
_FOLDED_VALUES = 8  # fewer, such as beta1 and beta2, are worth a line each
_WIDEST = 200  # lines for the children of one container
_DEEPEST_GUIDE = 40
_INLINE_TENSORS = 4


class Line(NamedTuple):
    guide: str
    name: str
    detail: str
    nbytes: int


@dataclass(eq=False)
class _Item:
    """One line. It stands for several nodes if it, or a line above it, is a fold."""

    name: str
    nodes: list[int]
    depth: int
    repeats: int = 1
    children: list["_Item"] = field(default_factory=list)


class Outline:
    def __init__(self, summary: Summary, *, fold: bool = True) -> None:
        self._summary, self._tree, self._paths, self._fold = summary, summary.tree, summary.paths, fold
        self.closed = 0  # containers that `lines` left unopened

    def lines(self, *, budget: int | None = None, depth: int | None = None) -> Iterator[Line]:
        """About `budget` lines, none of which is more than `depth` steps below the root."""
        root = _Item(self._paths.describe(self._summary.root, "/"), [self._summary.root], 0)
        self._open(root, budget, depth)
        pending = [(root, "", "")]
        while pending:
            item, guide, indent = pending.pop()
            yield Line(guide, item.name + (f" ×{item.repeats:,}" * (item.repeats > 1)), *self._detail(item))
            for at, child in enumerate(reversed(item.children)):
                more = ("│ " if at else "  ") * (len(indent) < 2 * _DEEPEST_GUIDE)
                pending.append((child, indent + ("├ " if at else "└ "), indent + more))

    def _open(self, root: _Item, budget: int | None, depth: int | None) -> None:
        order = itertools.count()
        waiting, used = [((False, 0), next(order), root)], 1
        while waiting:
            item = heapq.heappop(waiting)[2]
            children = self._children(item, depth)
            if (depth is not None and item.depth >= depth) or (budget and item.depth and used + len(children) > budget):
                self.closed += bool(children)
                continue
            if budget and len(children) > _WIDEST:
                rest = [node for child in children[_WIDEST:] for node in child.nodes]
                children[_WIDEST:] = [_Item(f"… {len(rest):,} more", [], 1)]
                self.closed += 1
            item.children, used = children, used + len(children)
            for child in children:
                if child.nodes and inline_text(self._paths, child.nodes[0]) is None:
                    rank = (bool(self._own_tensors(child.nodes[0])) or not self._bytes(child), -self._bytes(child))
                    heapq.heappush(waiting, (rank, next(order), child))

    def _children(self, item: _Item, depth: int | None) -> list[_Item]:
        tree, nodes, prefix, level = self._tree, item.nodes, "", item.depth + 1
        entries = self._entries(nodes[0])
        if self._fold and len(entries) == 1 and (depth is None or level < depth):
            ((step, only),) = entries
            if tree.type(only).core in (SEQUENCE, MAP) and inline_text(self._paths, only) is None:
                prefix, level, entries = f"{paths.text(step)}/", level + 1, self._entries(only)
        groups: dict[Hashable, list[tuple[str, int]]] = {}
        run = 0
        for at, (step, child) in enumerate(entries):
            name = paths.text(step)
            key: Hashable = child
            if self._fold and type(step) is int and step == at:
                run += at == 0 or self._signatures[child] != self._signatures[entries[at - 1][1]]
                key = (run,)
            elif self._fold:
                key = (_NUMBER.sub("0", name), self._signatures[child])
            groups.setdefault(key, []).append((name, child))
        # Nodes with one signature have one layout, so a child is equally far from each of them.
        shifts = [node - nodes[0] for node in nodes]
        items = []
        for group in groups.values():
            apart = len(group) < _FOLDED_VALUES and not self._summary.below(group[0][1])[0]
            for members in [[member] for member in group] if apart else [group]:
                name = plain(prefix + _folded_name([name for name, _ in members]), 60)
                items.append(_Item(name, [node + by for by in shifts for _, node in members], level, len(members)))
        return sorted(items, key=lambda child: child.nodes[0])

    def _entries(self, node: int) -> list[tuple[object, int]]:
        """Beside tensors, what only describes a container (such as torch's `_metadata`) shows only unfolded."""
        every, own = self._paths.entries(node), len(self._tree.children(self._tree.content(node)))
        if not self._fold or not self._summary.below(node)[0]:
            return every
        return every[:own] + [entry for entry in every[own:] if self._summary.below(entry[1])[0]]

    @cached_property
    def _signatures(self) -> dict[int, int]:
        """Equal numbers for subtrees that differ at most in their values."""
        tree, root = self._tree, self._summary.root
        numbers: dict[object, int] = {}
        signatures: dict[int, int] = {}
        for node in range(tree.ends[root] - 1, root - 1, -1):
            core, payload = tree.type(node).core, tree.payloads[node]
            shape: object
            if core == VALUE:
                shape = type(payload)
            elif core == TENSOR:
                shape = (self._summary.form(node), self._summary.tie(node) is None)
            else:
                keys = pack(payload) if core == MAP else None
                shape = (keys, *map(signatures.__getitem__, tree.children(node)))
            signatures[node] = numbers.setdefault((tree.types[node], shape), len(numbers))
        return signatures

    def _bytes(self, item: _Item) -> int:
        return self._summary.below(item.nodes[0])[1] * len(item.nodes) if item.nodes else 0

    def _detail(self, item: _Item) -> tuple[str, int]:
        if not item.nodes:
            return "", 0
        tree, node = self._tree, item.nodes[0]
        if not item.children and (text := inline_text(self._paths, node)) is not None:
            payloads = (tree.payloads[at : tree.ends[at]] for at in item.nodes[1:])
            varies = any(map(tree.payloads[node : tree.ends[node]].__ne__, payloads))
            return text + ", … (varies)" * varies, 0
        name, content = plain(type_name(tree, node)), tree.content(node)
        if tree.type(content).core == TENSOR:
            tie = self._summary.tie(content)
            words = [name] * (name != "tensor") + [self._summary.form_text(content)]
            return " ".join(words + ([] if tie is None else [f"= {self._paths.describe(tie)}"])), self._bytes(item)
        if tree.type(content).core == VALUE:
            return f"{name} {inline_text(self._paths, content)}", 0
        return name if item.children else f"{name}  {self._contents(node)}", self._bytes(item)

    def _own_tensors(self, node: int) -> list[tuple[object, int]]:
        """The tensors of a single layer, which fit its own line."""
        count = self._summary.below(node)[0]
        if not 0 < count <= _INLINE_TENSORS:
            return []
        entries = ((step, self._tree.content(child)) for step, child in self._paths.entries(node))
        own = [(step, child) for step, child in entries if self._tree.type(child).core == TENSOR]
        return own if len(own) == count else []

    def _contents(self, node: int) -> str:
        """What an unopened container holds."""
        if not (own := self._own_tensors(node)):
            count = self._summary.below(node)[0]
            return counted(count, "tensor") if count else counted(len(self._paths.entries(node)), "item")
        runs = itertools.groupby(own, lambda entry: self._summary.form_text(entry[1]))
        return "; ".join(f"{plain(', '.join(paths.text(step) for step, _ in run), 60)}: {form}" for form, run in runs)


def _folded_name(names: list[str]) -> str:
    """One name for names that differ only in their numbers, such as `h.{0..11}.weight`."""
    if len(names) == 1:
        return names[0]
    pieces = []
    for column in zip(*map(_NUMBER.split, names)):
        if len(distinct := set(column)) == 1:
            pieces.append(column[0])
            continue
        numbers = sorted(map(int, distinct))
        if numbers[-1] - numbers[0] == len(numbers) - 1:
            pieces.append(f"{{{numbers[0]}..{numbers[-1]}}}")
        else:
            pieces.append(f"{{{','.join(map(str, numbers))}}}" if len(numbers) <= 4 else "*")
    return "".join(pieces)
