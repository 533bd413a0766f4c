"""The file's side of a match: its nodes by name, after renames, and which of them the target has taken."""

import collections
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.errors import MismatchError
from nestsave.packing import parsing, require
from nestsave.restoring import renaming
from nestsave.restoring.options import Matching
from nestsave.restoring.target import Target
from nestsave.store.index import Form
from nestsave.tensors.dtypes import Array
from nestsave.text import plain
from nestsave.tree import paths, per_rank
from nestsave.tree.live import is_tensor
from nestsave.tree.names import Names, NodeNames
from nestsave.tree.nodes import LEAVES, OMITTED, PLAIN, Tree, take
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
        self._old = NodeNames(tree, names)
        self._taken = np.zeros(len(tree.types), bool)
        absent = tree.mask(lambda origin: origin == OMITTED or origin.kind == "unset")
        self._is_present = ~(self._old.hidden | absent | tree.inside(absent.nonzero()[0].tolist()))
        self._is_leaf = self._is_present & (tree.arities == 0)  # or an empty container
        self._is_required = self._find_required()  # the leaves that a target must have a place for
        above = () if at is None else checkpoint.paths.of(checkpoint.paths.find(at)) or ()
        self._parameters = dict(_parameter_names(tree, names, paths.join((*above, "")) if above else ""))
        self._new: dict[int, int] = {}  # for the names of leaves and of optimizers' parameters
        self._exact: dict[int, dict[Any, list[int]]] = {}
        self.changed: set[int] = set()  # the names that something has moved into or out of

    def _find_required(self) -> Array:
        tree = self.tree
        fixed = list(filter(tree.is_fixed, tree.where(lambda origin: origin.kind in ("code", "static", "partial"))))
        required = self._is_leaf & tree.mask(lambda origin: origin.core in LEAVES) & ~tree.inside(fixed)
        required[fixed] = False
        required[[node for node in tree.where(PLAIN.__eq__) if tree.payloads[node] is None]] = False
        return required

    @cached_property
    def _leaves(self) -> list[int]:
        return self._is_leaf.nonzero()[0].tolist()

    @cached_property
    def _required(self) -> list[int]:
        return self._is_required.nonzero()[0].tolist()

    def is_none(self, node: int) -> bool:
        return self.tree.payloads[node] is None and self.tree.type(node) == PLAIN

    def is_tensor(self, node: int) -> bool:
        return is_tensor(self.tree.type(node))

    def form(self, node: int) -> Form:
        return self.checkpoint.reader.index.form(self.tree.payloads[node])

    def name(self, node: int) -> int:
        return self._names[node]

    @cached_property
    def _names(self) -> list[int]:
        return list(map(self._new.get, self._old.column, self._old.column))

    def rename(self, options: Matching, target: Target) -> None:
        """Settle each node's name. It is called once, before anything is looked up."""
        if options.rename is None and not options.renumber:
            return
        names, parameters = self.names, [name for each in self._parameters.values() for name in each if name]
        old = list(dict.fromkeys([*take(self._old.column, self._leaves), *parameters]))
        new = dict(zip(old, old))
        if options.rename is not None:
            before = names.texts(old)
            after = renaming.renamed(before, options.rename)
            # The shortest go first, so that each finds the start of its path known.
            changes = sorted(zip(old, before, after), key=lambda change: len(change[2]))
            new |= {name: names.parse(text) for name, was, text in changes if text != was}
        if options.renumber:
            self._renumber(new, target, parameters)
        self._new = {before: after for before, after in new.items() if before != after}
        for name in (*self._new, *self._new.values()):
            names.mark_above(name, self.changed)
        if self._new:
            self._leaf_at  # noqa: B018  (it refuses two leaves with one name)

    def _renumber(self, new: dict[int, int], target: Target, parameters: list[int]) -> None:
        # An optimizer numbers its state in its own way, and only for parameters that have had a gradient.
        wholes, tensors = target.wholes(), [new[name] for name in parameters]
        depths = {self.names.depths[name] for name in wholes}
        required = {
            node: name
            for node, name in zip(self._required, map(new.__getitem__, take(self._old.column, self._required)))
            if not any(self.names.above(name, depth) in wholes for depth in depths)
        }
        tensors += [name for node, name in required.items() if self.is_tensor(node)]
        moved = renaming.renumbered(self.names, [*tensors, *required.values()], tensors, *target.leaves())
        for old, name in new.items():
            steps, known = [], name
            while known not in moved:
                steps.append(self.names.steps[known])
                known = self.names.parents[known]
            new[old] = self.names.below(moved[known], "/".join(steps[::-1])) if steps else moved[known]

    @cached_property
    def _leaf_at(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        old, new = self._old.column, self._names
        for node in self._required + (self._is_leaf & ~self._is_required).nonzero()[0].tolist():
            if (others := found.get(new[node])) is None:
                found[new[node]] = [node]
            elif old[others[0]] == old[node]:
                others.append(node)
            elif self._is_required[node]:
                first, second, both = map(plain, self.names.texts([old[others[0]], old[node], new[node]]))
                raise MismatchError(f"rename gives {first} and {second} the same path, {both or 'the root'}")
        return found

    @cached_property
    def _container_at(self) -> dict[int, list[int]]:
        found: dict[int, list[int]] = {}
        moved = dict(zip(self._leaves, take(self._names, self._leaves)))
        for node in reversed(self.tree.containers):
            is_named = node in self.tree.bookkeeping or not self._old.hidden[node]
            if is_named and node not in moved and (place := self._follow_children(node, moved)) is not None:
                moved[node] = place
                if self.tree.content(node) == node:
                    found.setdefault(place, []).append(node)
        return found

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

    def evident(self, target: Target) -> Array:
        """For each node of the target, the only node of the file that it could take; -1 where `find` must tell."""
        found = np.full(len(target.tree.types), -1) if self._new else target.names.twins(self._old)
        found[~self._is_present[found]] = -1
        slots = np.fromiter(target.slots, np.int64, len(target.slots))
        if rest := slots[found[slots] < 0].tolist():
            names = take(target.names.column, rest)
            leaves = (() if name in target.ambiguous else self._leaf_at.get(name, ()) for name in names)
            found[rest] = [each[0] if len(each) == 1 else -1 for each in leaves]
        return found

    def find(self, target: Target, node: int, evident: int, *, only_leaves: bool) -> int | None:
        """What has the name of a node of the target. An empty container counts as a leaf."""
        if evident >= 0:
            evident = self.tree.content(evident)
            if self._is_leaf[evident] or (self._is_present[evident] and not only_leaves):
                return evident
        leaf = self._choose(self._leaf_at.get(target.names[node]), target, node)
        if leaf is not None or only_leaves:
            return leaf
        return self._choose(self._container_at.get(target.names[node]), target, node)

    def _choose(self, found: list[int] | None, target: Target, node: int) -> int | None:
        """Where keys read alike, as `0` and `"0"` do, only the exact path tells them apart."""
        if not found or (len(found) == 1 and target.names[node] not in target.ambiguous):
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
        self._taken[node : self.tree.ends[node]] = True

    def take_leaves(self, nodes: Array) -> None:
        self._taken[nodes] = True

    def is_used(self, node: int) -> bool:
        return bool(self._taken[node : self.tree.ends[node]].any())

    def left_over(self) -> list[int]:
        return (self._is_required & ~self._taken).nonzero()[0].tolist()

    def renames(self) -> list[tuple[int, int]]:
        old = take(self._old.column, self._required) if self._new else []
        return [(name, self._new[name]) for name in old if name in self._new]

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
