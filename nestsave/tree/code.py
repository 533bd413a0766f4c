"""Tell code from data, so that code becomes a name and tensors never do."""

import contextlib
import functools
import math
import types
from collections import deque
from collections.abc import Iterator
from typing import Any

from nestsave.tensors import libraries
from nestsave.tree import classes
from nestsave.tree.nodes import SCALARS


def is_code(value: Any) -> bool:
    """Functions, also wrapped ones such as `jax.nn.relu`. Other callable objects have state, and no `__name__`."""
    return callable(value) and isinstance(getattr(value, "__name__", None), str)


def name_of(value: Any) -> str:
    named = value if is_code(value) else type(value)
    module, name = getattr(named, "__module__", None), getattr(named, "__qualname__", named.__name__)
    return f"{module}.{name}" if isinstance(module, str) else str(name)


def holds_tensors(root: Any) -> bool:
    """Whether a tensor can be reached. One number in a closure, such as a learning rate, is part of the code."""
    pending, seen = [(root, False)], {}
    while pending:
        value, enclosed = pending.pop()
        if type(value) in SCALARS or id(value) in seen or isinstance(value, type | types.ModuleType):
            continue
        if libraries.library_of(type(value)) is None:
            seen[id(value)] = value
            enclosed = enclosed or isinstance(value, types.FunctionType)
            pending.extend((inner, enclosed) for inner in _references(value))
        elif not enclosed or math.prod(value.shape) > 1:
            return True
    return False


def _references(value: Any) -> Iterator[Any]:
    if isinstance(value, dict):
        yield from dict.values(value)
    elif isinstance(value, list | tuple | set | frozenset | deque):
        yield from value
    elif isinstance(value, types.FunctionType):
        yield from (value.__defaults__, value.__kwdefaults__)
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # not yet assigned
                yield cell.cell_contents
    elif isinstance(value, types.MethodType | types.BuiltinMethodType):
        yield value.__self__
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    yield from classes.attributes(value, classes.slots(type(value))).values()
