"""Find classes among imported modules, and read and build instances, without running any of their code."""

import argparse
import collections
import dataclasses
import enum
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any


class Marker(enum.Enum):
    """What a field holds when it has no value of its own."""

    UNSET = "unset"
    MIRROR = "mirror"  # an attribute of a dict that is the item of the same name, or (`__dict__`) all of its items


# Built-in classes that can be subclassed, most specific first, each with a way to copy an instance's contents.
BASES: dict[Any, Callable[[Any], Any]] = {
    collections.OrderedDict: lambda x: collections.OrderedDict(collections.OrderedDict.items(x)),
    collections.defaultdict: lambda x: collections.defaultdict(x.default_factory, dict.items(x)),
    collections.deque: lambda x: collections.deque(collections.deque.__iter__(x), x.maxlen),
    dict: lambda x: dict(dict.items(x)),
    list: list.copy,
    tuple: lambda x: tuple(tuple.__iter__(x)),
    set: lambda x: set(set.__iter__(x)),
    frozenset: lambda x: frozenset(frozenset.__iter__(x)),
    str: str.__str__,
    bytes: bytes.__bytes__,
    bytearray: bytearray.copy,
    int: int.__int__,
    float: float.__float__,
    complex: complex.__complex__,
}
# Classes whose instances are nothing but their attributes.
NAMESPACES = (types.SimpleNamespace, argparse.Namespace, collections.UserDict, collections.UserList)
_NAMED_NAMESPACES = ("equinox.nn._shared:SharedNode", "transformers.generation.configuration_utils:GenerationConfig")


def is_namespace(cls: type) -> bool:
    return any(base in NAMESPACES or name_of(base) in _NAMED_NAMESPACES for base in ancestors(cls))


def name_of(cls: Any) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def is_a(cls: type, module: str, name: str) -> bool:
    """Whether `cls` derives from a library's class. It cannot if the library is not imported."""
    base = getattr(sys.modules.get(module), name, None)
    return base is not None and issubclass(cls, base)


def base_of(cls: type) -> Any:
    return next((base for base in BASES if issubclass(cls, base)), None)


def _namespace(owner: Any) -> Any:
    if issubclass(type(owner), type):
        return vars(type)["__dict__"].__get__(owner)
    # `vars` would wake a module that is loaded lazily.
    return object.__getattribute__(owner, "__dict__") if issubclass(type(owner), types.ModuleType) else {}


def ancestors(cls: type) -> tuple[type, ...]:
    return vars(type)["__mro__"].__get__(cls)


def member(cls: type, name: str) -> Any:
    """Like `getattr(cls, name, None)`, with no descriptor or metaclass involved."""
    return next((members[name] for members in map(_namespace, ancestors(cls)) if name in members), None)


def find(name: str) -> Any:
    """The class of this name in a module that is already imported, unless building one would later run code."""
    module, _, qualified = name.partition(":")
    found: Any = sys.modules.get(module)
    for step in qualified.split("."):
        found = _namespace(found).get(step)
    if found is None:  # as after `Conv = namedtuple("ConvState", ...)`
        candidates = (cls for cls in list(_namespace(sys.modules.get(module)).values()) if type(cls) is type)
        found = next((cls for cls in candidates if (cls.__module__, cls.__qualname__) == (module, qualified)), None)
    return found if issubclass(type(found), type) and member(found, "__del__") is None else None


def dataclass_fields(cls: type) -> tuple[str, ...] | None:
    declared = member(cls, "__dataclass_fields__")
    if not isinstance(declared, dict):
        return None
    holder: Any = types.SimpleNamespace(__dataclass_fields__=declared)
    return tuple(field.name for field in dataclasses.fields(holder))


def namedtuple_fields(cls: type) -> tuple[str, ...] | None:
    fields = member(cls, "_fields") if issubclass(cls, tuple) else None
    if type(count := member(cls, "n_sequence_fields")) is int:  # its equivalent in C, such as what `torch.max` gives
        fields = named if len(named := member(cls, "__match_args__") or ()) == count else None
    return fields if type(fields) is tuple and all(type(name) is str for name in fields) else None


def slots(cls: type) -> dict[str, Any]:
    return {
        name: descriptor
        for members in map(_namespace, reversed(ancestors(cls)))
        if "__slots__" in members
        for name, descriptor in members.items()
        if type(descriptor) is types.MemberDescriptorType
    }


def has_dict(cls: type) -> bool:
    return bool(vars(type)["__dictoffset__"].__get__(cls))


def attributes(instance: Any, cls_slots: dict[str, Any]) -> dict[str, Any]:
    found = dict(object.__getattribute__(instance, "__dict__")) if has_dict(type(instance)) else {}
    for name, descriptor in cls_slots.items():
        try:
            found[name] = descriptor.__get__(instance)
        except AttributeError:
            continue
    return found


def attribute_values(instance: Any, names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """Attributes to set on a new instance, with their markers resolved."""
    found = {}
    for name, value in zip(names, values):
        if value is not Marker.MIRROR:
            if value is not Marker.UNSET:
                found[name] = value
        elif name == "__dict__":
            object.__setattr__(instance, name, instance)
        elif dict.__contains__(instance, name):  # `select` may have left the item out
            found[name] = dict.__getitem__(instance, name)
    return found


def set_attributes(instance: Any, cls_slots: dict[str, Any], values: dict[str, Any]) -> None:
    for name, value in values.items():
        if name in cls_slots:
            cls_slots[name].__set__(instance, value)
        else:
            object.__getattribute__(instance, "__dict__")[name] = value


def copy_as(cls: type, content: Any) -> Any:
    """An instance of a subclass of `type(content)` with the same contents."""
    base: Any = type(content)
    if base.__hash__ is not None:
        return base.__new__(cls, content)
    instance = base.__new__(cls)
    if base is collections.OrderedDict:
        for key, value in content.items():  # its `__init__` would call the subclass's `__setitem__`
            base.__setitem__(instance, key, value)
    elif base is collections.defaultdict:
        base.__init__(instance, content.default_factory, content)
    elif base is collections.deque:
        base.__init__(instance, content, content.maxlen)
    else:
        base.__init__(instance, content)
    return instance
