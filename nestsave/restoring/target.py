"""The target's side of a match: the slots that a file can fill."""

import collections
import enum
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from nestsave.tree import optimizers, pytrees, values
from nestsave.tree.live import Live, is_tensor
from nestsave.tree.names import Names, NodeNames
from nestsave.tree.nodes import BOX, MAP, REFUSED, SEQUENCE, STATIC, TENSOR, VALUE, Type, take

_EXTRA_STATE = "_extra_state"  # what a torch module calls the result of its `get_extra_state`


class Role(enum.IntEnum):
    NONE = 0  # a container whose children are the slots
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


def _usual_role(origin: Type) -> Role:
    if origin == REFUSED:
        return Role.UNKNOWN
    if is_tensor(origin):
        return Role.TENSOR
    if origin.core in (VALUE, TENSOR):
        return Role.GENERATOR if is_generator(origin) else Role.VALUE
    return Role.LIST if origin.core == SEQUENCE else Role.NONE


class Target:
    def __init__(self, root: Any, names: Names) -> None:
        self.live = live = Live(root)
        self.tree = tree = live.tree
        self._all_names, self.names = names, NodeNames(tree, names)
        self._code = tree.where(lambda origin: origin.kind == "code" or origin in (STATIC, REFUSED))
        self.owners: dict[int, int] = {}  # for a node in an object's state, that object
        roles = list(map(list(map(_usual_role, tree.schema)).__getitem__, tree.types))
        for node in live.atoms:
            roles[node] = Role.FIXED if tree.is_fixed(node) else Role.COMPOSITE
        objects = tree.where(lambda origin: origin.kind == "state")
        for node in objects:
            self._find_roles_in_state(node, roles)
        wholes = [node for node in tree.containers if roles[node] not in (Role.NONE, Role.LIST)]
        is_reached = ~(tree.inside(wholes) | self.names.hidden)
        self._roles = np.frombuffer(bytearray(roles), np.uint8) * is_reached
        nodes = self._roles.nonzero()[0].tolist()
        self.slots: dict[int, Role] = dict(zip(nodes, take(roles, nodes)))
        self.stateful = [node for node in objects if is_reached[node]]
        self.stateful.sort(key=lambda node: (tree.ends[node], -node))  # inner objects first

    @cached_property
    def held(self) -> list[int]:
        """What the program may hold a reference to, and what a file cannot supply."""
        return self.tree.where(lambda t: t.core == TENSOR or t.kind in ("state", "variable") or is_generator(t))

    def _find_roles_in_state(self, owner: int, roles: list[Role]) -> None:
        tree, holder, node = self.tree, self.live[owner], owner + 1
        is_complete, is_module = pytrees.is_graph_node(type(holder)), optimizers.is_module(holder)
        while node < tree.ends[owner]:
            self.owners[node] = owner
            if roles[node] is Role.TENSOR:
                if is_module and self._is_unsettled(node):
                    roles[node] = Role.OPEN
            elif not is_complete and roles[node] not in (Role.UNKNOWN, Role.FIXED):
                roles[node] = self._role_in_state(node, owner) or roles[node]
            is_over = roles[node] not in (Role.NONE, Role.LIST) or tree.type(node).kind == "state"
            node = tree.ends[node] if is_over else node + 1

    def _is_unsettled(self, node: int) -> bool:
        """Whether a tensor of a torch module may have another shape in the file."""
        if type(self.live[node]).__name__.startswith("Uninitialized"):
            return True
        return self._has_extra_state and self._all_names.steps[self.names[node]] == _EXTRA_STATE

    @cached_property
    def _has_extra_state(self) -> bool:
        return self.names.mentions(_EXTRA_STATE)

    def _role_in_state(self, node: int, owner: int) -> Role:
        """A fresh object's state is often not yet in its final form: a history is empty, or a best value is None."""
        tree, holder, value = self.tree, self.live[owner], self.live[node]
        if node <= tree.content(owner):
            if (
                optimizers.is_optimizer(holder)
                and isinstance(value, dict)
                and {"state", "param_groups"} <= value.keys()
            ):
                return Role.OPTIMIZER
            if optimizers.is_module(holder) or tree.type(node).core == BOX or (tree.type(node).core == MAP and value):
                return Role.NONE
        return Role.NONE if tree.has_any(self.held, node) or tree.has_any(self._code, node) else Role.OPEN

    def holder(self, node: int) -> Any:
        """The object in whose state a node is, or None."""
        return self.live[self.owners[node]] if node in self.owners else None

    @cached_property
    def ambiguous(self) -> set[int]:
        """The names that several slots have."""
        counts = collections.Counter(take(self.names.column, list(self.slots)))
        return {name for name, count in counts.items() if count > 1}

    def having(self, *roles: Role) -> list[int]:
        return np.array([role in roles for role in Role])[self._roles].nonzero()[0].tolist()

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
            if not (own := list(module.named_buffers())):
                continue
            known = set(take(self.names.column, state))
            buffers = ((self._all_names.below(self.names[node], key), each) for key, each in own)
            if others := [(name, buffer) for name, buffer in buffers if name not in known]:
                ties = set(map(self.live.tie, filter(self.live.is_tensor, state)))
                yield from ((name, buffer) for name, buffer in others if optimizers.view_of(buffer) not in ties)
