"""Turn objects into a schema and untyped nodes, in one pass without recursion."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from nestsave import limits
from nestsave.errors import LimitError, NestsaveError, UnsupportedTypeError
from nestsave.tensors.python_adapter import LONG
from nestsave.tree import code, optimizers, split, values
from nestsave.tree.nodes import PLAIN, REFUSED, STATIC, TENSOR, Parts, Tree, Type
from nestsave.tree.paths import Paths

_NUMBERS = frozenset((type(None), bool, int, float))
_NDARRAY = Type(TENSOR, "numpy")


class Refusal(NamedTuple):
    """Why a value cannot be saved. It is raised only if `select` keeps the value."""

    value: Any
    error: Exception


def erase(root: Any, splitter: Callable[[type], split.Splitter] = split.splitter) -> Tree:
    """The payload of each tensor node is the tensor itself."""
    stateful: dict[int, Any] = {}
    tree = take_apart(root, splitter, stateful, everything=False)
    return optimizers.with_parameter_paths(tree, stateful)


def take_apart(
    root: Any, splitter: Callable[[type], split.Splitter], objects: dict[int, Any], *, everything: bool
) -> Tree:
    """Puts in `objects`, by node, each object that has a state, or `everything` that is not its own payload."""
    numbers = {PLAIN: 0, _NDARRAY: 1}
    types: list[int] = []
    payloads: list[Any] = []
    splitters: dict[type, split.Splitter] = {}
    # The containers being visited, by id. Holding them keeps those ids from being reused.
    ancestors: dict[int, tuple[Any, Iterator[Any], bool]] = {}
    siblings, static, ndarray = iter((root,)), False, np.ndarray
    while True:
        for value in siblings:
            cls = type(value)
            if cls is ndarray and not value.dtype.hasobject:
                types.append(1)
                payloads.append(value)
                continue
            if cls in _NUMBERS or (cls is str and len(value) < LONG):
                types.append(0)
                payloads.append(value)
                continue
            try:
                if id(value) in ancestors:
                    raise UnsupportedTypeError("it contains itself, and a file holds only trees")
                if cls not in splitters:
                    splitters[cls] = splitter(cls)
                origin, payload, children = splitters[cls](value)
            except Exception as error:
                origin, payload, children = _refuse(value, error, static)
            if everything or origin.kind == "state":
                objects[len(types)] = value
            types.append(numbers.setdefault(origin, len(numbers)))
            payloads.append(payload)
            if children is not None:
                if len(ancestors) >= limits.DEPTH or len(types) > limits.NODES:
                    limits.check("the depth of the tree", len(ancestors) + 1, limits.DEPTH)
                    limits.check("the number of nodes", len(types), limits.NODES)
                ancestors[id(value)] = (value, siblings, static)
                siblings, static = iter(children), static or origin is STATIC
                break
        else:
            if not ancestors:
                limits.check("the number of nodes", len(types), limits.NODES)
                return Tree(list(numbers), types, payloads)
            _, siblings, static = ancestors.popitem()[1]


def _refuse(value: Any, error: Exception, static: bool) -> Parts:
    if static and isinstance(error, UnsupportedTypeError) and not code.holds_tensors(value):
        return values.code(code.name_of(value))
    return Parts(REFUSED, Refusal(value, error))


def raise_refusals(tree: Tree, root: str = "the state") -> None:
    if REFUSED not in tree.schema or not (refused := tree.where(REFUSED.__eq__)):
        return
    value, error = tree.payloads[refused[0]]
    where, cls = Paths(tree).describe(refused[0], root), type(value)
    if not isinstance(error, NestsaveError):
        error.add_note(f"while saving {where}")
        raise error
    message = f"cannot save {where} ({code.name_of(cls).removeprefix('builtins.')}): {error}."
    if isinstance(error, split.UnknownClassError):
        message += (
            f" Leave it out, or call nestsave.register({cls.__name__}, to_state=lambda obj: ...,"
            " from_state=lambda state: ...)."
        )
    if len(refused) > 1:
        message += f" {len(refused) - 1:,} more cannot be saved either."
    raise (LimitError if isinstance(error, LimitError) else UnsupportedTypeError)(message)
