"""Names: paths in which a dot separates steps as a slash does, so that flat and nested forms agree.

A name is a number, so that a deep tree costs no more than a wide one until its paths are printed.
"""

import itertools
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from nestsave.tensors.dtypes import Array
from nestsave.tree import paths
from nestsave.tree.nodes import BOX, MAP, SEQUENCE, Tree
from nestsave.tree.paths import Paths

ROOT = 0
_NEAR = 32  # steps to go back in search of a known start of a path. Each copies the path


class Names:
    def __init__(self) -> None:
        self.parents, self.steps, self.depths = [ROOT], [""], [0]
        self._numbers: dict[tuple[int, str], int] = {}  # by parent and step, or by an ancestor and several steps

    def below(self, name: int, path: str) -> int:
        head, slash, step = path.replace(".", "/").rpartition("/")
        if slash:
            name = self._numbers.get((name, head)) or self._add_head(name, head)
        return self._child(name, step)

    def _child(self, name: int, step: str) -> int:
        found = self._numbers.setdefault((name, step), count := len(self.steps))
        if found == count:
            self.parents.append(name)
            self.steps.append(step)
            self.depths.append(self.depths[name] + 1)
        return found

    def _add_head(self, start: int, head: str) -> int:
        """Remember all but the last step of a path, which its neighbours are likely to share."""
        rest, steps = head, list[str]()
        while (name := self._numbers.get((start, rest))) is None:
            if "/" not in rest or len(steps) == _NEAR:
                name, steps = start, head.split("/")[::-1]
                break
            rest, _, step = rest.rpartition("/")
            steps.append(step)
        for step in reversed(steps):
            name = self._child(name, step)
        self._numbers[start, head] = name
        return name

    def parse(self, path: str) -> int:
        return self.below(ROOT, path) if path else ROOT

    def find(self, path: str) -> int | None:
        """Like `parse`, for a name that exists already."""
        name: int | None = ROOT
        for step in path.replace(".", "/").split("/") if path else ():
            name = None if name is None else self._numbers.get((name, step))
        return name

    def text(self, name: int) -> str:
        return self.texts([name])[0]

    def texts(self, names: Iterable[int]) -> list[str]:
        names, parents, steps, heads = list(names), self.parents, self.steps, {ROOT: ""}
        for parent in sorted(set(map(parents.__getitem__, names))):  # each comes after those above it
            name, trail = parent, [""]
            while name not in heads:
                trail.append(steps[name])
                name = parents[name]
            heads[parent] = heads[name] + "/".join(reversed(trail))
        return [heads[parents[name]] + steps[name] for name in names]

    def above(self, name: int, depth: int) -> int:
        """A name's first `depth` steps."""
        while name and self.depths[name] > depth:
            name = self.parents[name]
        return name

    def mark_above(self, name: int, marked: set[int]) -> None:
        """Add a name and all that lead to it."""
        while name not in marked:
            marked.add(name)
            name = self.parents[name]


class _Inexact(list[Any]):
    """The text of some steps that does not tell them apart, from each other or from those of another tree."""

    def __eq__(self, other: object) -> bool:
        return False


_THROUGH = [None]  # the steps of a box that holds nothing but its content


class NodeNames:
    """The name of each node of a tree, by its number. None is made until one is asked for."""

    def __init__(self, tree: Tree, names: Names) -> None:
        self.names, self._ends = names, tree.ends
        self.hidden = tree.inside(bookkeeping := list(tree.bookkeeping))
        self.hidden[bookkeeping] = True
        # For each container that is not hidden, the step to each child; None for the content of a box.
        fields = [[*origin.fields, *origin.attributes] for origin in tree.schema]
        by_type = [[None, *own[1:]] if origin.core == BOX else own or None for origin, own in zip(tree.schema, fields)]
        self._steps: list[Sequence[Any] | None] = list(map(by_type.__getitem__, tree.types))
        for node in (tree.mask(lambda origin: origin.core in (MAP, SEQUENCE)) & ~self.hidden).nonzero()[0].tolist():
            if type(steps := tree.payloads[node]) is int:
                steps = range(steps)
            elif not {str, int}.issuperset(map(type, steps)):
                steps = _Inexact(map(paths.text, Paths(tree).steps(node)))
            self._steps[node] = steps
        for node in self.hidden.nonzero()[0].tolist():
            self._steps[node] = None

    def __getitem__(self, node: int) -> int:
        return self.column[node]

    @cached_property
    def column(self) -> list[int]:
        found, ends, below = [ROOT] * len(self._ends), self._ends, self.names.below
        for node in itertools.compress(itertools.count(), self._steps):
            name, child = found[node], node + 1
            for step in self._steps[node] or ():
                found[child] = name if step is None else below(name, step if type(step) is str else paths.text(step))
                child = ends[child]
        return found

    def mentions(self, text: str) -> bool:
        """Whether any key or field ends with this."""
        steps = itertools.chain.from_iterable(filter(None, self._steps))
        return any(type(step) is str and step.endswith(text) for step in steps)

    def twins(self, other: "NodeNames") -> Array:
        """For each node, the other's node that the very same steps lead to, among the very same siblings; or -1."""
        ours, theirs, found = self._steps, other._steps, [-1] * len(self._steps)
        if ours == theirs and self._ends == other._ends:
            return np.arange(len(found))
        node = twin = 0
        while node < len(found):
            found[node] = twin
            if (steps := ours[node]) and steps == theirs[twin]:
                node, twin = node + 1, twin + 1
            elif steps == _THROUGH:
                node += 1
            elif theirs[twin] == _THROUGH:
                twin += 1
            else:
                node, twin = self._ends[node], other._ends[twin]
        return np.array(found)
