"""JAX pytree nodes and Flax's containers. Nothing here imports either library."""

import sys
from collections.abc import Callable
from typing import Any

from nestsave.errors import UnsupportedTypeError
from nestsave.text import listing, plain
from nestsave.tree import classes, code
from nestsave.tree.nodes import BOX, RECORD, Parts, Static, Type

_MAPPINGS = {"FrozenDict": ("flax.core.frozen_dict", "_dict"), "State": ("flax.nnx.statelib", "raw_mapping")}


def is_node(cls: type) -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and jax.tree_util.is_tree_node(cls)


def is_variable(cls: type) -> bool:
    return classes.is_a(cls, "flax.nnx", "Variable")


def is_graph_node(cls: type) -> bool:
    return classes.is_a(cls, "flax.nnx", "Pytree")


def is_axis_box(cls: type) -> bool:
    return classes.is_a(cls, "flax.core.meta", "AxisMetadata")


def flax_splitter(cls: type) -> Callable[[Any], Parts] | None:
    name = classes.name_of(cls)
    if is_graph_node(cls):
        return lambda module: Parts(Type(BOX, "state", name, ("value",)), None, (_graph_state(module),))
    if is_variable(cls):
        origin = Type(BOX, "variable", name, ("value", "metadata"))
        return lambda variable: Parts(origin, None, (variable.get_raw_value(), Static(variable.get_metadata())))
    for short, (module, contents) in _MAPPINGS.items():
        if cls is getattr(sys.modules.get(module), short, None):
            return lambda mapping: Parts(Type(BOX, "flax", short, ("value",)), None, (getattr(mapping, contents),))
    return None


def _graph_state(module: Any) -> Any:
    graph, state = sys.modules["flax.nnx"].split(module)
    if code.holds_tensors(graph):
        names = [plain(str(name)) for name, value in graph.attributes if code.holds_tensors(value)]
        raise UnsupportedTypeError(
            f"nnx leaves the tensors in its static attribute {listing(names)} out of its state; use an nnx.Variable"
        )
    return state


def build_mapping(name: str, contents: dict[Any, Any]) -> Any:
    """None if Flax is not imported."""
    module = sys.modules.get(_MAPPINGS[name][0])
    return module and getattr(module, name)(contents)


def build_variable(cls: type, value: Any, metadata: dict[str, Any]) -> Any:
    variable: Any = object.__new__(cls)
    template = sys.modules["flax.nnx"].Variable.from_metadata(
        value, dict.copy(metadata) | {"hijax": False, "ref": False}
    )
    slots = classes.slots(cls)
    classes.set_attributes(variable, slots, classes.attributes(template, classes.slots(type(template))))
    return variable


def _flatten(node: Any) -> tuple[list[tuple[Any, Any]], Any]:
    keyed, static = sys.modules["jax"].tree_util.flatten_one_level_with_keys(node)
    return list(keyed), static


def mark_static(node: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """The attributes of a pytree node, with those that are not its children marked."""
    keyed, _ = _flatten(node)
    names = {getattr(key, "name", None) for key, _ in keyed}
    if not names <= attributes.keys():
        children = {id(child) for _, child in keyed}
        names = {name for name, value in attributes.items() if not children.isdisjoint(map(id, _near(value)))}
    return {name: value if name in names else Static(value) for name, value in attributes.items()}


def _near(value: Any) -> list[Any]:
    return [value, *(value.values() if isinstance(value, dict) else value if isinstance(value, list | tuple) else ())]


def split_node(node: Any, attributes: dict[str, Any]) -> Parts:
    """A node that is no dataclass. It can be rebuilt only if its children are in its attributes, under their keys."""
    name, (keyed, static) = classes.name_of(type(node)), _flatten(node)
    held = {id(inner) for value in attributes.values() for inner in _near(value)}
    unkeyed = all(type(key).__name__ == "FlattenedIndexKey" or _step(key) in attributes for key, _ in keyed)
    if attributes and unkeyed and all(id(child) in held for _, child in keyed):
        marked = mark_static(node, attributes)
        return Parts(Type(RECORD, "pytree", name, tuple(marked)), None, marked.values())
    steps = tuple(_step(key) for key, _ in keyed)
    if len(set(steps)) < len(steps):
        steps = tuple(map(str, range(len(steps))))
    return Parts(Type(RECORD, "keyed", name, steps, ("aux_data",)), None, (*(c for _, c in keyed), Static(static)))


def with_children(node: Any, children: list[Any]) -> Any:
    """A node like this one, made by its own unflatten function."""
    top = iter((False,))
    return sys.modules["jax"].tree.structure(node, is_leaf=lambda _: next(top, True)).unflatten(children)


def _step(key: Any) -> str:
    return str(next((getattr(key, name) for name in ("name", "key", "idx") if hasattr(key, name)), key))


def is_bundle_of_code(value: Any) -> bool:
    """Such as an Optax transformation, which is a named tuple of functions."""
    return bool(classes.namedtuple_fields(type(value))) and all(map(code.is_code, value))
