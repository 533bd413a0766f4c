"""The file's side of a match: its nodes by name, after renames, and which of them the target has taken."""

import collections
from collections.abc import Iterator
from typing import Any

from nestsave.checkpoint import Checkpoint
from nestsave.errors import MismatchError
from nestsave.packing import parsing, require
from nestsave.restoring import renaming
from nestsave.restoring.options import Matching
from nestsave.restoring.target import Target
from nestsave.store.index import Form
from nestsave.tensors import libraries
from nestsave.text import plain
from nestsave.tree import paths, per_rank
from nestsave.tree.names import Names
from nestsave.tree.nodes import LEAVES, OMITTED, PLAIN, TENSOR, Tree
from nestsave.tree.optimizers import PARAMETER_PATHS
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns


class Saved:
    def __init__(self, checkpoint: Checkpoint, at: Path | None, select: Patterns | None, names: Names) -> None:
        self.checkpoint, self.names = checkpoint, names
        # Where no rank's value has been chosen, one stands in, so that the rest of the match can go on.
        tree, self.undecided = per_rank.resolved(checkpoint.part(at, select), None)
        self.tree = tree
        self.paths = Paths(tree)
        self.omitted = tree.where(OMITTED.__eq__)
        self._old = names.of_nodes(tree)
        self._taken = bytearray(len(tree.types))
        self._leaves: list[int] = []
        self._required: list[int] = []  # the leaves that a target must have a place for
        self._find_leaves()
        above = () if at is None else checkpoint.paths.of(checkpoint.paths.find(at)) or ()
        self._parameters = dict(_parameter_names(tree, names, paths.join((*above, "")) if above else ""))
        self._new: dict[int, int] = {}  # for the names of leaves and of optimizers' parameters
        self._leaf_at: dict[int, list[int]] = {}
        self._container_at: dict[int, list[int]] = {}
        self._exact: dict[int, dict[Any, list[int]]] = {}
        self.changed: set[int] = set()  # the names that something has moved into or out of

    def _find_leaves(self) -> None:
        tree, node, optional_until = self.tree, 0, 0
        while node < len(tree.types):
            origin = tree.type(node)
            if node in tree.bookkeeping or origin == OMITTED or origin.kind == "unset":
                node = tree.ends[node]
                continue
            if tree.is_fixed(node):
                optional_until = max(optional_until, tree.ends[node])
            if tree.ends[node] == node + 1:
                self._leaves.append(node)
                if origin.core in LEAVES and node >= optional_until and not self.is_none(node):
                    self._required.append(node)
            node += 1

    def is_none(self, node: int) -> bool:
        return self.tree.payloads[node] is None and self.tree.type(node) == PLAIN

    def is_tensor(self, node: int) -> bool:
        origin = self.tree.type(node)
        return origin.core == TENSOR and origin.kind != libraries.PYTHON

    def form(self, node: int) -> Form:
        return self.checkpoint.reader.index.form(self.tree.payloads[node])

    def name(self, node: int) -> int:
        return self._new.get(self._old[node], self._old[node])

    def rename(self, options: Matching, target: Target) -> None:
        """Settle each node's name. It is called once, before anything is looked up."""
        names, parameters = self.names, [name for each in self._parameters.values() for name in each if name]
        old = list(dict.fromkeys([*map(self._old.__getitem__, self._leaves), *parameters]))
        new = old
        if options.rename is not None:
            before = list(map(names.text, old))
            after = renaming.renamed(before, options.rename)
            new = [name if a == b else names.parse(b) for name, a, b in zip(old, before, after)]
        self._new = dict(zip(old, new))
        if options.renumber:
            self._renumber(target, parameters)
        self._new = {before: after for before, after in self._new.items() if before != after}
        for name in (*self._new, *self._new.values()):
            names.mark_above(name, self.changed)
        self._index()

    def _renumber(self, target: Target, parameters: list[int]) -> None:
        # An optimizer numbers its state in its own way, and only for parameters that have had a gradient.
        wholes, tensors = target.wholes(), [self._new[name] for name in parameters]
        depths = {self.names.depths[name] for name in wholes}
        required = [
            node
            for node in self._required
            if not any(self.names.above(self.name(node), depth) in wholes for depth in depths)
        ]
        tensors += [self.name(node) for node in required if self.is_tensor(node)]
        moved = renaming.renumbered(self.names, [*tensors, *map(self.name, required)], tensors, *target.leaves())
        for old, name in self._new.items():
            steps, known = [], name
            while known not in moved:
                steps.append(self.names.steps[known])
                known = self.names.parents[known]
            self._new[old] = self.names.below(moved[known], "/".join(steps[::-1])) if steps else moved[known]

    def _index(self) -> None:
        for node in self._required:
            name = self.name(node)
            others = self._leaf_at.setdefault(name, [])
            if others and self._old[others[0]] != self._old[node]:
                first, second, both = (plain(self.names.text(n)) for n in (self._old[others[0]], self._old[node], name))
                raise MismatchError(f"rename gives {first} and {second} the same path, {both or 'the root'}")
            others.append(node)
        for node in sorted(set(self._leaves).difference(self._required)):
            others = self._leaf_at.setdefault(self.name(node), [])
            if not others or self._old[others[0]] == self._old[node]:
                others.append(node)
        moved = {node: self.name(node) for node in self._leaves}
        for node in reversed(self.tree.containers):
            if node not in moved and (place := self._follow_children(node, moved)) is not None:
                moved[node] = place
                if self.tree.content(node) == node:
                    self._container_at.setdefault(place, []).append(node)

    def _follow_children(self, node: int, moved: dict[int, int]) -> int | None:
        """A container keeps its name if any child stays below it. Otherwise it goes where the first child went."""
        names, name = self.names, self._old[node]
        if name not in self.changed:
            return name
        children = [child for child in self.tree.children(node) if child in moved]
        if any(names.above(moved[child], names.depths[name]) == name for child in children):
            return name
        if not children:
            return None
        steps = names.depths[self._old[children[0]]] - names.depths[name]
        return names.above(moved[children[0]], names.depths[moved[children[0]]] - steps)

    def leaf(self, target: Target, node: int) -> int | None:
        """The leaf, or empty container, that has the name of a node of the target."""
        return self._choose(self._leaf_at.get(target.names[node]), target, node)

    def anything(self, target: Target, node: int) -> int | None:
        leaf = self.leaf(target, node)
        return self._choose(self._container_at.get(target.names[node]), target, node) if leaf is None else leaf

    def _choose(self, found: list[int] | None, target: Target, node: int) -> int | None:
        """Where keys read alike, as `0` and `"0"` do, only the exact path tells them apart."""
        if not found or (len(found) == 1 and not target.is_ambiguous(node)):
            return found[0] if found else None
        if found[0] not in self._exact:
            self._exact[found[0]] = collections.defaultdict(list)
            for each in sorted(found):
                self._exact[found[0]][self.paths.of(each)].append(each)
        same = self._exact[found[0]][target.live.paths.of(node)]
        return next((each for each in same if not self._taken[each]), None)

    def subtrees(self) -> list[str]:
        """The steps from the root that `at` could take."""
        return [paths.text(step) for step, node in self.paths.entries(0) if self.tree.ends[node] > node + 1]

    def take(self, node: int) -> None:
        self._taken[node : self.tree.ends[node]] = b"\1" * (self.tree.ends[node] - node)

    def is_used(self, node: int) -> bool:
        return any(self._taken[node : self.tree.ends[node]])

    def left_over(self) -> list[int]:
        return [node for node in self._required if not self._taken[node]]

    def renames(self) -> list[tuple[int, int]]:
        return [(self._old[node], self.name(node)) for node in self._required if self._old[node] in self._new]

    def parameter_names(self, state: int) -> list[int | None]:
        """For the content of an optimizer: the name that each parameter has now, if it was recorded."""
        return [name and self._new.get(name, name) for name in self._parameters.get(state, ())]


def _parameter_names(tree: Tree, names: Names, prefix: str) -> Iterator[tuple[int, list[int | None]]]:
    for node in tree.where(lambda origin: origin.kind == "state" and origin.attributes == (PARAMETER_PATHS,)):
        recorded = tree.payloads[tree.children(node)[-1]]
        with parsing("the paths of an optimizer's parameters"):
            require(type(recorded) is list, "they are not a list")
            found = [path.removeprefix(prefix) if path and path.startswith(prefix) else None for path in recorded]
        yield tree.content(node), [None if path is None else names.parse(path) for path in found]
