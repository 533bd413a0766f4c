"""The target's side of a match: the slots that a file can fill."""

import collections
import enum
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from nestsave.tree import optimizers, pytrees, values
from nestsave.tree.live import Live
from nestsave.tree.names import Names
from nestsave.tree.nodes import BOX, MAP, REFUSED, SEQUENCE, STATIC, TENSOR, VALUE, Type


class Role(enum.Enum):
    TENSOR = enum.auto()
    VALUE = enum.auto()
    GENERATOR = enum.auto()
    COMPOSITE = enum.auto()  # a masked, sparse or object array
    FIXED = enum.auto()  # code or a static field: the target keeps its own
    OPEN = enum.auto()  # a part of an object's state that takes whatever the file has there
    OPTIMIZER = enum.auto()
    LIST = enum.auto()  # only its length is checked here; its items are slots of their own
    UNKNOWN = enum.auto()  # something that could not have been saved


def is_generator(origin: Type) -> bool:
    return origin.kind == "builtin" and origin.name in values.GENERATORS


class Target:
    def __init__(self, root: Any, names: Names) -> None:
        self.live = live = Live(root)
        self.tree = tree = live.tree
        self._all_names, self.names = names, names.of_nodes(tree)
        # What the program may hold a reference to, and what a file cannot supply.
        self.held = tree.where(lambda t: t.core == TENSOR or t.kind in ("state", "variable") or is_generator(t))
        self._code = tree.where(lambda origin: origin.kind == "code" or origin in (STATIC, REFUSED))
        self.owners: dict[int, int] = {}  # for a node in an object's state, that object
        self.stateful: list[int] = []
        self.slots: dict[int, Role] = {}
        for node, _ in live.walk(0, self._visit):
            if tree.type(node).kind == "state":
                self.stateful.append(node)
        self.stateful.sort(key=lambda node: (tree.ends[node], -node))  # inner objects first

    def _visit(self, node: int) -> bool:
        """Note a node's role, and say whether that settles all below it."""
        tree, parent = self.tree, self.tree.parents[node]
        if (
            parent >= 0
            and (owner := parent if tree.type(parent).kind == "state" else self.owners.get(parent)) is not None
        ):
            self.owners[node] = owner
        if node in tree.bookkeeping:
            return True
        if (role := self._role(node)) is not None:
            self.slots[node] = role
        return role not in (None, Role.LIST)

    def _role(self, node: int) -> Role | None:
        live, origin = self.live, self.tree.type(node)
        if origin == REFUSED:
            return Role.UNKNOWN
        if self.tree.is_fixed(node):
            return Role.FIXED
        if node in self.owners and (role := self._role_in_state(node, self.owners[node])):
            return role
        if live.is_tensor(node):
            return Role.TENSOR
        if origin.core in (VALUE, TENSOR):
            return Role.GENERATOR if is_generator(origin) else Role.VALUE
        if live.is_composite(node):
            return Role.COMPOSITE
        return Role.LIST if origin.core == SEQUENCE else None

    def _role_in_state(self, node: int, owner: int) -> Role | None:
        """A fresh object's state is often not yet in its final form: a history is empty, or a best value is None."""
        tree, holder, value = self.tree, self.live[owner], self.live[node]
        if pytrees.is_graph_node(type(holder)):
            return None
        if node <= tree.content(owner):
            if (
                optimizers.is_optimizer(holder)
                and isinstance(value, dict)
                and {"state", "param_groups"} <= value.keys()
            ):
                return Role.OPTIMIZER
            if optimizers.is_module(holder) or tree.type(node).core == BOX or (tree.type(node).core == MAP and value):
                return None
        if self.live.is_tensor(node) and optimizers.is_module(holder):
            is_lazy = type(value).__name__.startswith("Uninitialized")
            return Role.OPEN if is_lazy or self._all_names.steps[self.names[node]] == "_extra_state" else None
        return None if tree.has_any(self.held, node) or tree.has_any(self._code, node) else Role.OPEN

    def holder(self, node: int) -> Any:
        """The object in whose state a node is, or None."""
        return self.live[self.owners[node]] if node in self.owners else None

    def is_ambiguous(self, node: int) -> bool:
        return self.names[node] in self._ambiguous

    @cached_property
    def _ambiguous(self) -> set[int]:
        counts = collections.Counter(map(self.names.__getitem__, self.slots))
        return {name for name, count in counts.items() if count > 1}

    def having(self, *roles: Role) -> list[int]:
        return [node for node, role in self.slots.items() if role in roles]

    def wholes(self) -> set[int]:
        """The names of slots that take a subtree as it is."""
        nodes = self.having(Role.OPEN, Role.OPTIMIZER, Role.COMPOSITE)
        return {self.names[node] for node in nodes if not self.live.is_tensor(node)}

    def leaves(self) -> tuple[list[int], list[int]]:
        """The names of the slots that hold data, and of those that hold tensors."""
        nodes = self.having(Role.TENSOR, Role.VALUE, Role.GENERATOR, Role.OPEN)
        nodes = [node for node in nodes if self.live[node] is not None]
        return [self.names[node] for node in nodes], [self.names[n] for n in nodes if self.live.is_tensor(n)]

    def outside_state(self) -> Iterator[tuple[int, Any]]:
        """The name and value of each buffer that a torch module leaves out of its state."""
        for node in self.stateful:
            if not optimizers.is_module(module := self.live[node]):
                continue
            state = self.tree.among(self.tree.tensors, node)
            known = set(map(self.names.__getitem__, state))
            buffers = ((self._all_names.below(self.names[node], key), each) for key, each in module.named_buffers())
            if others := [(name, buffer) for name, buffer in buffers if name not in known]:
                ties = set(map(self.live.tie, filter(self.live.is_tensor, state)))
                yield from ((name, buffer) for name, buffer in others if optimizers.view_of(buffer) not in ties)
