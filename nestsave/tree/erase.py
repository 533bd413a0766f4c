"""Turn objects into a schema and untyped nodes, in one pass without recursion."""

from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

import numpy as np

from nestsave import collector, limits
from nestsave.errors import LimitError, NestsaveError, UnsupportedTypeError
from nestsave.tensors.python_adapter import LONG
from nestsave.tree import code, optimizers, split, values
from nestsave.tree.nodes import DICT, LIST, NDARRAY, PLAIN, REFUSED, SCALARS, STATIC, TUPLE, Parts, Tree
from nestsave.tree.paths import Paths

_NUMBERS = frozenset((type(None), bool, int, float))
_MANY = 64  # children, from which two passes in C are faster than one in Python
_LARGE = 4096  # nodes
_CYCLE = "it contains itself, and a file holds only trees"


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
    with collector.paused():
        tree, is_whole = _visit(root, splitter, objects, everything, skip_repeats=True)
        if not is_whole:
            objects.clear()
            tree, _ = _visit(root, splitter, objects, everything, skip_repeats=False)
    return tree


def _visit(
    root: Any, splitter: Callable[[type], split.Splitter], objects: dict[int, Any], everything: bool, skip_repeats: bool
) -> tuple[Tree, bool]:
    """The tree, and whether it is whole.

    A few lists that each hold the next one twice make billions of nodes. To refuse those at once, a first pass only
    counts a large container that it meets again. The loop is dense, since a call costs more than most nodes do.
    """
    numbers = {origin: number for number, origin in enumerate((PLAIN, NDARRAY, DICT, LIST, TUPLE))}
    types: list[int] = []
    payloads: list[Any] = []
    splitters: dict[type, split.Splitter] = {}
    # Both hold containers by id, which keeps those ids from being reused.
    ancestors: dict[int, tuple[Any, Iterator[Any], bool, int]] = {}
    large: dict[int, tuple[Any, int]] = {}
    siblings, static, skipped = iter((root,)), False, 0
    ndarray, only_numbers, only_scalars = np.ndarray, _NUMBERS.issuperset, SCALARS.issuperset
    children: Any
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
            if (key := id(value)) in large:
                skipped += large[key][1]
                continue
            if key in ancestors:
                origin, payload, children = _refuse(value, UnsupportedTypeError(_CYCLE), static)
                number = numbers.setdefault(origin, len(numbers))
            elif cls is dict and only_scalars(map(type, payload := list(value))):
                number, origin, children = 2, DICT, [*value.values()]
            elif cls is list or cls is tuple:
                if len(value) > limits.NODES:
                    _check_nodes(len(value))
                number, origin, children = (3, LIST, value.copy()) if cls is list else (4, TUPLE, value)
                payload = len(children)
            else:
                try:
                    if cls not in splitters:
                        splitters[cls] = splitter(cls)
                    origin, payload, children = splitters[cls](value)
                except Exception as error:
                    origin, payload, children = _refuse(value, error, static)
                number = numbers.setdefault(origin, len(numbers))
                if origin.kind == "state":
                    objects[len(types)] = value
            if everything:
                objects[len(types)] = value
            types.append(number)
            payloads.append(payload)
            if children is None:
                continue
            if (start := len(types) + skipped) > limits.NODES or len(ancestors) >= limits.DEPTH:
                limits.check_running("the depth of the tree", len(ancestors) + 1, limits.DEPTH)
                _check_nodes(start)
            if only_numbers(map(type, children)) or (len(children) > _MANY and _are_inline(children)):
                if len(children) > _LARGE and skip_repeats:
                    _check_nodes(start + len(children))
                    large[key] = (value, len(children) + 1)
                types += bytes(len(children))
                payloads += children
                continue
            ancestors[key] = (value, siblings, static, start)
            siblings, static = iter(children), static or origin is STATIC
            break
        else:
            if not ancestors:
                _check_nodes(len(types) + skipped)
                return Tree(list(numbers), types, payloads), not skipped
            key, (value, siblings, static, start) = ancestors.popitem()
            if (count := len(types) + skipped - start) > _LARGE and skip_repeats:
                large[key] = (value, count + 1)


def _are_inline(children: Collection[Any]) -> bool:
    texts = filter(str.__instancecheck__, children)
    return _NUMBERS.union([str]).issuperset(map(type, children)) and max(map(len, texts)) < LONG


def _check_nodes(so_far: int) -> None:
    limits.check_running("the number of nodes", so_far, limits.NODES)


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
