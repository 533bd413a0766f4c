"""Paths: from a node to its path, and from a path to its node."""

import bisect
import difflib
import enum
import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nestsave.errors import AbsentPathError
from nestsave.packing import parsing
from nestsave.text import listing, plain, shortened
from nestsave.tree import values
from nestsave.tree.nodes import BOX, MAP, SEQUENCE, Tree
from nestsave.tree.standins import Opaque

Path = str | tuple[Any, ...]
NO_STEP: Any = object()  # from a box to its content
_SHOWN_LEVELS = 16


def text(step: Any) -> str:
    if type(step) is str:
        return step
    if isinstance(step, enum.Enum) or (isinstance(step, Opaque) and step.origin.kind == "enum"):
        return str(step.name)
    try:
        return str(step)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return hex(step) if isinstance(step, int) else "?"


def join(steps: Iterable[Any]) -> str:
    return "/".join(map(text, steps))


def suggest(wanted: str, known: list[str]) -> str:
    """The end of a message about something that is not there."""
    wanted = wanted[:200]
    # difflib takes a long time over many names, so it sees only those that share most with the wanted one.
    pairs = {wanted[at : at + 2] for at in range(len(wanted))}
    likely = sorted((name[:200] for name in known), key=lambda name: -sum(pair in name for pair in pairs))[:200]
    if near := difflib.get_close_matches(wanted, likely, 3, 0.5):
        return f"did you mean {listing(list(map(plain, near)))}?"
    return f"there is {listing(list(map(plain, known)))}" if known else "nothing is there"


class Paths:
    """Finds its way around one tree, and remembers the containers that it has been through."""

    def __init__(self, tree: Tree) -> None:
        self.tree = tree
        self._edges: dict[int, tuple[Sequence[Any], list[int]]] = {}
        self._named: dict[int, dict[str, int]] = {}
        self._slashed: dict[int, bool] = {}
        self._exact: dict[int, dict[Any, int]] = {}

    def steps(self, node: int) -> Sequence[Any]:
        """The step to each of a node's own children."""
        origin, payload = self.tree.type(node), self.tree.payloads[node]
        if origin.core == SEQUENCE:
            return range(payload)
        if origin.core == MAP:
            with parsing("a key in /nodes"):
                return values.decode_keys(payload)
        if origin.core == BOX:
            return (NO_STEP, *origin.fields[1:], *origin.attributes)
        return (*origin.fields, *origin.attributes)

    def entries(self, node: int, *, details: bool = True) -> list[tuple[Any, int]]:
        """The steps that lead on from a node, through any boxes: its contents, then the boxes' `details`."""
        return list(zip(*self._columns(node, details)))

    def _columns(self, node: int, details: bool = True) -> tuple[list[Any], list[int]]:
        content = self.tree.content(node)
        steps, children = list(self.steps(content)), self.tree.children(content)
        for box in range(content - 1, node - 1, -1) if details else ():
            steps += self.steps(box)[1:]
            children += self.tree.children(box)[1:]
        return steps, children

    def of(self, node: int, deepest: int | None = None, root: int = 0) -> tuple[Any, ...] | None:
        """A node's exact path, or None if it has more steps than `deepest`."""
        steps = (step for step in self._descent(root, node) if step is not NO_STEP)
        path = tuple(itertools.islice(steps, None if deepest is None else deepest + 1))
        return path if deepest is None or len(path) <= deepest else None

    def _descent(self, at: int, node: int) -> Iterator[Any]:
        while at != node:
            if at not in self._edges:
                self._edges[at] = (self.steps(at), self.tree.children(at))
            steps, children = self._edges[at]
            position = bisect.bisect_right(children, node) - 1
            at = children[position]
            yield steps[position]

    def describe(self, node: int, root: str = "the root") -> str:
        """A node's path, for a message. The middle of a long one is left out, and takes no time."""
        steps = list(itertools.islice(self._descent(0, node), 2 * _SHOWN_LEVELS + 1))
        if len(steps) > 2 * _SHOWN_LEVELS:
            above = functools.reduce(lambda at, _: self.tree.parents[at], range(_SHOWN_LEVELS), node)
            steps[_SHOWN_LEVELS:] = ["…", *self._descent(above, node)]
        texts = [shortened(text(step), 200) for step in steps if step is not NO_STEP]
        return plain("/".join(texts)) or repr("") if texts else root

    def public(self, node: int, root: int = 0) -> Path:
        """A node's path as a string, unless that would lead somewhere else."""
        path = self.of(node, root=root) or ()
        found = self._follow(join(path), root)[0]
        return join(path) if found is not None and self.tree.content(found) == self.tree.content(node) else path

    def walk(self, root: int = 0, deepest: int | None = None) -> Iterator[tuple[int, Any, int]]:
        """Depth, step and node for everything below a node, in tree order."""
        pending: list[Any] = [(1, *entry) for entry in reversed(self.entries(root))] if deepest != 0 else []
        while pending:
            yield (entry := pending.pop())
            depth, _, node = entry
            if self.tree.ends[node] > node + 1 and depth != deepest:
                pending += [(depth + 1, *entry) for entry in reversed(self.entries(node))]

    def find(self, path: Path | int, root: int = 0) -> int:
        found, reached, rest = self._search(path, root)
        if found is None:
            hint = suggest(rest.partition("/")[0], list(reversed(self._names(reached))))
            raise AbsentPathError(f"nothing is at {plain(str(path))}. In {self.describe(reached)}, {hint}")
        return found

    def has(self, path: Path | int, root: int = 0) -> bool:
        return self._search(path, root)[0] is not None

    def _search(self, path: Path | int, node: int) -> tuple[int | None, int, str]:
        if isinstance(path, str):
            result = self._follow(path, node)
            return result if result[0] is not None else self._follow(path.strip("/"), node)
        for step in path if isinstance(path, tuple | list) else (path,):
            if node not in self._exact:
                self._exact[node] = dict(reversed(self.entries(node)))
            if step not in self._exact[node]:
                return None, node, text(step)
            node = self._exact[node][step]
        return node, node, ""

    def _names(self, node: int) -> dict[str, int]:
        if node not in self._named:
            # Where two steps read alike, a string wins, and then the earlier.
            steps, children = self._columns(node)
            if not {str}.issuperset(map(type, steps)):
                entries = sorted(zip(steps, children), key=lambda entry: type(entry[0]) is not str)
                steps, children = [text(step) for step, _ in entries], [child for _, child in entries]
            self._named[node] = dict(zip(reversed(steps), reversed(children)))
        return self._named[node]

    def _follow(self, path: str, root: int = 0) -> tuple[int | None, int, str]:
        """The node at a path, whose keys may themselves hold slashes; else how far the path led, and its rest."""
        if not path:
            return root, root, ""
        steps = path.split("/")
        pending, furthest = [(root, 0, 1)], (0, root)
        while pending:
            node, start, stop = pending.pop()
            if start == len(steps):
                return node, node, ""
            furthest = max(furthest, (start, node))
            names = self._names(node)
            if stop < len(steps) and (stop > start + 1 or self._has_slashes(node)):
                pending.append((node, start, stop + 1))
            if (child := names.get("/".join(steps[start:stop]))) is not None:
                pending.append((child, stop, stop + 1))
        return None, furthest[1], "/".join(steps[furthest[0] :])

    def _has_slashes(self, node: int) -> bool:
        if node not in self._slashed:
            self._slashed[node] = "/" in "".join(self._names(node))
        return self._slashed[node]
