"""Turn nodes back into objects, without recursion, and without calling anything that the file names."""

import collections
import functools
import types
from collections.abc import Callable, Collection
from typing import Any

from nestsave import collector
from nestsave.errors import NestsaveError
from nestsave.packing import parsing, require
from nestsave.tree import classes, composites, pytrees, records, registry, standins, values
from nestsave.tree.nodes import MAP, ORDERED_DICT, SEQUENCE, TENSOR, VALUE, Tree, Type, put
from nestsave.tree.paths import Paths
from nestsave.tree.standins import Placeholder

Builder = Callable[[Any, list[Any]], Any]  # from a payload and children
Maker = Callable[..., Any]  # from children; None asks for a stand-in


def build(tree: Tree, tensors: list[Any], imports: Collection[str] = ()) -> Any:
    """`tensors` has an object for each of `tree.tensors`. Values may import the frameworks in `imports`."""
    leaves = tree.payloads.copy()
    put(leaves, tree.tensors, tensors)
    builders: dict[int, Builder] = {}
    # Going backwards, each node finds its children on top of the stack. Runs of ready leaves are pushed at once.
    stack: list[Any] = []
    done = len(leaves)
    (nodes,) = tree.mask(lambda origin: origin.core != TENSOR and origin is not tree.schema[0]).nonzero()
    columns = (column[::-1].tolist() for column in (nodes, tree.type_column[nodes], tree.arities[nodes]))
    try:
        with collector.paused():
            for node, number, arity in zip(*columns):
                if (end := node + 1 + arity) <= done:  # all its children are ready leaves
                    children = leaves[node + 1 : end]
                    if end < done:
                        stack += leaves[done - 1 : end - 1 : -1]
                else:
                    stack += leaves[done - 1 : node : -1]
                    children = stack[: -arity - 1 : -1]
                    del stack[-arity:]
                done = node
                if number not in builders:
                    builders[number] = _builder(tree.schema[number], imports)
                stack.append(builders[number](leaves[node], children))
    except Exception as error:
        where = Paths(tree).describe(done, "the root")
        if tree.type(done).kind == "registered" and not isinstance(error, NestsaveError):
            error.add_note(f"while loading {where} with its registered from_state")
            raise
        with parsing(f"the value at {where}"):
            raise
    return stack[0] if done == 0 else leaves[0]


def _builder(origin: Type, imports: Collection[str]) -> Builder:
    if origin.core == VALUE:
        return lambda payload, _: values.build(origin, payload, imports)
    if origin.core == SEQUENCE:
        return (lambda _, children: tuple(children)) if origin.kind == "tuple" else (lambda _, children: children)
    if origin.core == MAP:
        return _map_builder(collections.OrderedDict if origin == ORDERED_DICT else dict, imports)
    if origin.kind in ("static", "state"):
        return lambda _, children: children[0]
    if origin.kind == "registered" and origin.name in registry.BY_NAME:
        return lambda _, children: registry.BY_NAME[origin.name].from_state(children[0])
    make = _maker(origin, imports)

    def build_or_stand_in(_: Any, children: list[Any]) -> Any:
        made = None if make is None else make(*children)
        return standins.container(origin, children) if made is None else made

    return build_or_stand_in


def _map_builder(cls: type, imports: Collection[str]) -> Builder:
    def build_map(keys: list[Any], children: list[Any]) -> Any:
        try:
            mapping = cls(zip(keys, children))
        except TypeError:  # a key that is no plain value is a list, which has no hash
            mapping = cls(zip(values.decode_keys(keys, imports), children))
        if len(mapping) < len(keys):
            raise ValueError("a key is repeated")
        return mapping

    return build_map


def _maker(origin: Type, imports: Collection[str]) -> Maker | None:
    fixed: dict[str, Maker] = {
        "slice": slice,
        "deque": lambda items, maxlen: collections.deque(list.copy(items), maxlen),
        "defaultdict": _defaultdict,
        "objects": composites.build_objects,
        "masked": composites.build_masked,
        "sparse": lambda *parts: composites.build_sparse(values.module("torch", imports), origin.name, *parts),
        "flax": lambda contents: pytrees.build_mapping(origin.name, dict.copy(contents)),
    }
    if origin.kind in fixed:
        return fixed[origin.kind]
    if origin.kind == "record":
        return instance_maker(records.class_for(origin), origin)
    cls = classes.find(origin.name)
    if cls is None:
        return None
    if origin.kind == "partial":
        return functools.partial(_partial, cls) if issubclass(cls, functools.partial) else None
    if origin.kind == "variable":
        return functools.partial(pytrees.build_variable, cls) if pytrees.is_variable(cls) else None
    return instance_maker(cls, origin) if _fits(cls, origin) else None


def _defaultdict(items: dict[Any, Any], factory: Any) -> Any:
    known = type(factory) is Placeholder or any(factory is each for each in (None, *values.BUILTIN_CLASSES))
    require(known, "its factory is not from the fixed list")
    return collections.defaultdict(factory, dict.copy(items))


def _partial(cls: type, function: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    require(type(args) is tuple and type(keywords) is dict, "its arguments are not a tuple and a dict")
    if not callable(function) or cls is not functools.partial:
        return None
    return functools.partial(function, *args, **keywords)


def _fits(cls: type, origin: Type) -> bool:
    if origin.kind == "namedtuple":
        return classes.namedtuple_fields(cls) == origin.fields
    if origin.kind == "subclass":
        return classes.base_of(cls) is not None and classes.namedtuple_fields(cls) is None and len(origin.fields) == 1
    if classes.base_of(cls) is not None:
        return False
    if origin.kind == "dataclass":
        fields = classes.dataclass_fields(cls)
        return fields is not None and set(fields) == set(origin.fields)
    if origin.kind == "pytree":
        return pytrees.is_node(cls) and classes.dataclass_fields(cls) is None
    return origin.kind == "namespace" and classes.is_namespace(cls)


def instance_maker(cls: Any, origin: Type) -> Maker | None:
    base, slots = classes.base_of(cls), classes.slots(cls)
    # An instance of a built-in class holds the fields as its contents. Any other holds them as attributes.
    count = 0 if base is None else len(origin.fields)
    names = (*origin.fields, *origin.attributes)[count:]
    if not classes.has_dict(cls) and not slots.keys() >= set(names):
        return None
    blank = types.SimpleNamespace if issubclass(cls, types.SimpleNamespace) else object

    def make(*children: Any) -> Any:
        try:
            if base is None:
                instance = blank.__new__(cls)
            elif origin.kind != "subclass":
                instance = tuple.__new__(cls, children[:count])
            elif type(children[0]) is base:
                instance = classes.copy_as(cls, children[0])
            else:
                return None
        except TypeError:  # the class is abstract, or has state of its own in C
            return None
        if names:
            classes.set_attributes(instance, slots, classes.attribute_values(instance, names, children[count:]))
        return instance

    return make
