"""Carry out a plan in the target's own objects."""

import collections
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nestsave.errors import CorruptFileError, UnsupportedTypeError
from nestsave.packing import pack
from nestsave.restoring import checks, specs
from nestsave.restoring.plan import Plan
from nestsave.restoring.target import Role, Target
from nestsave.restoring.transfer import Transfer
from nestsave.tree import classes, generators, optimizers, pytrees
from nestsave.tree.erase import erase
from nestsave.tree.nodes import BOX, MAP, RECORD, SEQUENCE
from nestsave.tree.paths import NO_STEP

_PARTLY = "The target is partly written: restore it again before using it."


def restore(plan: Plan, transfer: Transfer) -> None:
    target, live = plan.target, plan.target.live
    # New objects come first, so that damage in them leaves the target as it was.
    with _adding("Nothing was changed.", transfer):
        plan.check(transfer)
        assignments = _Assignments(plan)
        existing = [fill for fill in plan.fills if fill.tensor is not None]
        assignments.check_shared(plan)
        checks.check_overlaps(transfer, plan.findings, existing)
        plan.findings.raise_unless_ok(transfer.checkpoint.name)
        transfer.open_files(existing)
        leaves = {node: value for node, value in plan.values.items() if node not in plan.unchanged}
        leaves |= plan.load_adopted(transfer)
        transfer.run([fill for fill in plan.fills if fill.tensor is None])
    with _adding(_PARTLY, transfer):
        transfer.run(existing)
        leaves |= plan.filled(lambda kept: kept)
        for node in target.having(Role.GENERATOR, Role.COMPOSITE):
            if node in leaves and (target.slots[node] is Role.GENERATOR or node not in target.owners):
                _overwrite(live[node], leaves.pop(node), target.slots[node])
        for node in target.stateful:
            load_state(target, node, live[node], live.rebuilt(leaves, node + 1))
            leaves[node] = live[node]
        assignments.run(leaves)


@contextmanager
def _adding(outcome: str, transfer: Transfer) -> Iterator[None]:
    """Say on any error what has become of the target."""
    try:
        with transfer.checkpoint.explaining():
            yield
    except CorruptFileError as error:
        error.args = (f"{error} {outcome}",)
        raise
    except BaseException as error:
        if outcome not in str(error):
            error.add_note(outcome)
        raise


def _overwrite(old: Any, new: Any, role: Role) -> None:
    if role is Role.GENERATOR:
        generators.copy_state(new, old)
    elif hasattr(old, "copy_"):
        with sys.modules["torch"].no_grad():
            old.copy_(new)
    else:
        np.asarray(old)[...] = np.asarray(new)
        if isinstance(old, np.ma.MaskedArray):
            is_hard = old.hardmask
            old.soften_mask().mask = np.ma.getmaskarray(new)
            old.fill_value = new.fill_value
            if is_hard:
                old.harden_mask()


def load_state(target: Target, node: int, holder: Any, state: Any) -> None:
    try:
        if pytrees.is_graph_node(type(holder)):
            sys.modules["flax.nnx"].update(holder, state)
        else:
            holder.load_state_dict(state)
    except Exception as error:
        error.add_note(f"while restoring {target.live.paths.describe(node, 'the target')}")
        raise


def check_loadable(target: Target) -> None:
    for node in target.stateful:
        holder = target.live[node]
        if not pytrees.is_graph_node(type(holder)) and not callable(getattr(holder, "load_state_dict", None)):
            raise UnsupportedTypeError(
                f"cannot restore {target.live.paths.describe(node, 'the target')}: {type(holder).__name__} has"
                " state_dict() but no load_state_dict(). Pass its state as like= to get new values."
            )


class _Assignments:
    """Decides where each new value goes, and refuses if one has nowhere to go."""

    def __init__(self, plan: Plan) -> None:
        self.target, self.live, self.tree = plan.target, plan.target.live, plan.target.tree
        check_loadable(self.target)
        self._nodes: set[int] = set()  # to be replaced in their parents
        self._refusals: dict[int, str] = {}
        self._sealed, self._converted = self._below("flax"), self._below("registered")
        for fill in plan.moments:
            fill.tensor = None if specs.why_not_writable(fill.spec, fill.like) else fill.like
        for node, fill in plan.tensors.items():
            reason = specs.why_not_writable(fill.spec, fill.like) or self._converted.get(node)
            if reason is None:
                fill.tensor = fill.like
            elif self._is_in_variable(node):
                self._replace(node)
            elif node not in self.target.owners or self._would_be_ignored(node):
                self._refusals[node] = reason
        for node in (*plan.values, *plan.adopted):
            if self.target.slots[node] in (Role.GENERATOR, Role.COMPOSITE):
                if node in self._converted:
                    self._refusals[node] = self._converted[node]
            elif node not in plan.unchanged:
                self._replace(node)
        if self._refusals:
            node, others = min(self._refusals), len(self._refusals) - 1
            raise UnsupportedTypeError(
                f"cannot set {self.live.paths.describe(node, 'the target')} in place: {self._refusals[node]}"
                f"{f' (and {others:,} more cannot be set)' * bool(others)}. Nothing was changed."
                " Use nestsave.load(path, like=target), which returns new objects."
            )

    def check_shared(self, plan: Plan) -> None:
        """A generator or a mutable container that the target holds twice can take only one value."""
        firsts: dict[tuple[int, int], int] = {}
        for node, value in plan.values.items():
            parent = self.tree.parents[node]
            if self.target.slots[node] is Role.GENERATOR:
                place = (id(self.live[node]), 0)
            elif parent >= 0 and self._is_settable(parent, node):
                place = (id(self.live[self._outermost(parent)]), node - parent)
            else:
                continue
            first = firsts.setdefault(place, node)
            if first != node and pack(erase(plan.values[first]).payloads) != pack(erase(value).payloads):
                checks.conflict(plan.findings, ~first, ~node)

    def _below(self, kind: str) -> dict[int, str]:
        """The nodes inside a FrozenDict, or in the state of a registered class, which may be only a copy."""
        found: dict[int, str] = {}
        for box in self.tree.where(lambda origin: origin.kind == kind and origin.name != "State"):
            if box not in found and box not in self.target.owners:
                reason = f"{type(self.live[box]).__name__} can only be made anew"
                found |= dict.fromkeys(range(box + 1, self.tree.ends[box]), reason)
        return found

    def _is_in_variable(self, node: int) -> bool:
        return node > 0 and self.tree.type(node - 1).kind == "variable"

    def _would_be_ignored(self, node: int) -> bool:
        """Torch copies into a meta parameter without complaint, and without effect."""
        return optimizers.is_module(self.target.holder(node)) and getattr(self.live[node], "is_meta", False)

    def _replace(self, leaf: int) -> None:
        """An immutable container is replaced in turn, unless the program may be holding on to things in it."""
        node = leaf
        while node not in self.target.owners and node not in self._nodes:
            parent = self.tree.parents[node]
            if parent >= 0 and self._is_settable(parent, node):
                self._nodes.add(node)
            elif parent <= 0 or self.tree.has_any(self.target.held, parent):
                holder = self.live[self._outermost(max(parent, 0))]
                reason = self._sealed.get(node) or self._converted.get(node)
                self._refusals[leaf] = reason or f"{type(holder).__name__} is immutable"
                return
            else:
                node = parent

    def _outermost(self, node: int) -> int:
        while self.tree.is_wrapped(node):
            node -= 1
        return node

    def _is_settable(self, parent: int, child: int) -> bool:
        origin, holder = self.tree.type(parent), self.live[parent]
        if origin.kind == "variable" and not self.live.is_stand_in(parent):
            return True
        if child in self._sealed or child in self._converted:
            return False
        if origin.core in (MAP, SEQUENCE):
            return not isinstance(holder, tuple)
        if origin.core == BOX and origin.kind != "dataclass":
            return origin.kind == "subclass" and child != parent + 1
        if isinstance(holder, tuple) or origin.core not in (RECORD, BOX):
            return False
        is_frozen = getattr(getattr(holder, "__dataclass_params__", None), "frozen", False)
        return origin.kind in ("dataclass", "namespace", "pytree") and not is_frozen

    def run(self, leaves: dict[int, Any]) -> None:
        by_parent = collections.defaultdict(set)
        for node in self._nodes:
            by_parent[self.tree.parents[node]].add(node)
        for parent, nodes in by_parent.items():
            origin, holder = self.tree.type(parent), self.live[parent]
            is_container = origin.core in (MAP, SEQUENCE)
            keys: Any = list(holder) if origin.core == MAP else self.live.paths.steps(parent)
            for key, child in zip(keys, self.tree.children(parent)):
                if child not in nodes:
                    continue
                value = self.live.rebuilt(leaves, child)
                if is_container:
                    self.live[self._outermost(parent)][key] = value
                elif origin.kind == "variable":
                    holder.set_raw_value(value)
                else:
                    classes.set_attributes(
                        holder, classes.slots(type(holder)), {origin.fields[0] if key is NO_STEP else key: value}
                    )
