"""Classes that the program has taught us to save."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nestsave.tree import classes
from nestsave.tree.nodes import SCALARS


class Registration(NamedTuple):
    name: str
    to_state: Callable[[Any], Any]
    from_state: Callable[[Any], Any]


BY_CLASS: dict[type, Registration] = {}
BY_NAME: dict[str, Registration] = {}


def register(
    cls: type, *, to_state: Callable[[Any], Any], from_state: Callable[[Any], Any], name: str | None = None
) -> None:
    """Save instances of exactly `cls` as `to_state(instance)`, and load them with `from_state(state)`.

    Files know the class by `name`, which defaults to its module and qualified name. Give one if the class may move.
    A later registration of the same class or name replaces an earlier one.
    """
    if not isinstance(cls, type) or not callable(to_state) or not callable(from_state):
        raise TypeError("register takes a class, and functions for to_state and from_state")
    if cls in SCALARS or cls in (dict, list, tuple) or classes.name_of(cls) == "numpy:ndarray":
        raise ValueError(f"{cls.__name__} is saved as it is, and cannot be registered")
    if name is not None and type(name) is not str:
        raise TypeError(f"name must be a string, not {name!r}")
    registration = Registration(classes.name_of(cls) if name is None else name, to_state, from_state)
    earlier = next((other for other, entry in BY_CLASS.items() if entry.name == registration.name), cls)
    if classes.name_of(earlier) != classes.name_of(cls):  # else the class was defined again, as notebooks do
        raise ValueError(f"the name {name!r} is already registered for {classes.name_of(earlier)}")
    BY_CLASS[cls] = BY_NAME[registration.name] = registration
