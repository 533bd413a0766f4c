"""Choose how each class is taken apart, other than lists and tuples. The first rule that fits wins."""

import collections
import functools
import sys
import types
from collections.abc import Callable
from typing import Any

from nestsave.errors import UnsupportedTypeError
from nestsave.tensors import libraries
from nestsave.tensors.python_adapter import LONG
from nestsave.tree import classes, code, composites, pytrees, records, registry, values
from nestsave.tree.classes import Marker
from nestsave.tree.nodes import BOX, DICT, ORDERED_DICT, PLAIN, RECORD, STATIC, TENSOR, Parts, Static, Type
from nestsave.tree.standins import Placeholder

Splitter = Callable[[Any], Parts]


class UnknownClassError(UnsupportedTypeError):
    """The refusal that `register` is the answer to."""


def splitter(cls: type) -> Splitter:
    if (registration := registry.BY_CLASS.get(cls)) is not None:
        origin = Type(BOX, "registered", registration.name, ("value",))
        return lambda instance: Parts(origin, None, (registration.to_state(instance),))
    if found := _BUILTIN.get(cls) or values.splitter(cls):
        return found
    if library := libraries.library_of(cls):
        return _tensor_splitter(cls, library)
    if issubclass(cls, type):
        return lambda value: values.of_class(value) or _code(value)
    if issubclass(cls, types.ModuleType):
        return values.of_module
    if origin_type := records.origin_of(cls):
        return _instance_splitter(cls, origin_type)
    if callable(classes.member(cls, "state_dict")):
        origin = Type(BOX, "state", classes.name_of(cls), ("value",))
        return lambda instance: Parts(origin, None, (instance.state_dict(),))
    if issubclass(cls, functools.partial):
        origin = Type(RECORD, "partial", classes.name_of(cls), ("func", "args", "keywords"))
        return lambda partial: Parts(origin, None, (partial.func, partial.args, partial.keywords))
    return pytrees.flax_splitter(cls) or _class_splitter(cls) or _code


def _long(value: str | bytes | bytearray) -> Parts:
    if len(value) >= LONG:
        return Parts(Type(TENSOR, libraries.PYTHON, type(value).__name__), value)
    return Parts(PLAIN, value) if type(value) is not bytearray else values.builtin("builtins.bytearray", value)


def _ordered_dict(mapping: Any) -> Parts:
    if vars(mapping):
        return _instance_splitter(type(mapping), _subclass(type(mapping)))(mapping)
    return Parts(ORDERED_DICT, values.encode_keys(mapping), list(mapping.values()))


def _defaultdict(mapping: Any) -> Parts:
    factory = mapping.default_factory
    if factory is not None and factory not in values.BUILTIN_CLASSES and not isinstance(factory, Placeholder):
        factory = Placeholder(code.name_of(factory))
    return Parts(Type(BOX, "defaultdict", "", ("value", "default_factory")), None, (dict(mapping), factory))


_BUILTIN: dict[type, Splitter] = {
    dict: lambda x: Parts(DICT, values.encode_keys(x), list(x.values())),
    slice: lambda x: Parts(Type(RECORD, "slice", "", ("start", "stop", "step")), None, (x.start, x.stop, x.step)),
    collections.OrderedDict: _ordered_dict,
    collections.defaultdict: _defaultdict,
    collections.deque: lambda x: Parts(Type(BOX, "deque", "", ("value", "maxlen")), None, (list(x), x.maxlen)),
    Static: lambda x: Parts(STATIC, None, (_opaque_static(x.value),)),
    **dict.fromkeys((str, bytes, bytearray), _long),
}


def _opaque_static(value: Any) -> Any:
    is_opaque = pytrees.is_bundle_of_code(value) and not code.holds_tensors(value)
    return Placeholder(code.name_of(value)) if is_opaque else value


def _code(value: Any) -> Parts:
    if not code.is_code(value):
        raise UnknownClassError("nestsave does not know this class")
    if code.holds_tensors(value):
        raise UnsupportedTypeError("it is code that holds tensors, which saving only its name would lose")
    return values.code(code.name_of(value))


def _tensor_splitter(cls: type, library: str) -> Splitter:
    if library == "numpy" and classes.name_of(cls) in ("numpy.ma:MaskedArray", "numpy.ma.core:MaskedArray"):
        return composites.split_masked
    variant_of = libraries.adapter(library).variant
    tensor_type = functools.cache(lambda variant: Type(TENSOR, library, variant))

    strided = sys.modules["torch"].strided if library == "torch" else None

    def split(tensor: Any) -> Parts:
        variant = variant_of(tensor)
        if library == "numpy" and tensor.dtype.hasobject:
            return composites.split_objects(tensor)
        if strided is not None and tensor.layout is not strided:
            return composites.split_sparse(tensor, variant)
        return tuple.__new__(Parts, (tensor_type(variant), tensor, None))  # half the time of calling the class

    return split


def _subclass(cls: type) -> Type:
    return Type(BOX, "subclass", classes.name_of(cls), ("value",))


def _class_splitter(cls: type) -> Splitter | None:
    name = classes.name_of(cls)
    if (fields := classes.namedtuple_fields(cls)) is not None:
        return _instance_splitter(cls, Type(RECORD, "namedtuple", name, fields))
    if classes.base_of(cls) is not None:
        return _instance_splitter(cls, _subclass(cls))
    if (fields := classes.dataclass_fields(cls)) is not None:
        return _dataclass_splitter(cls, fields)
    slots = classes.slots(cls)
    if classes.is_namespace(cls):

        def split(instance: Any) -> Parts:
            found = _attributes(instance, slots)
            return Parts(Type(RECORD, "namespace", name, tuple(found)), None, found.values())

        return split
    if pytrees.is_node(cls):
        return lambda node: pytrees.split_node(node, _attributes(node, slots))
    return None


def _attributes(instance: Any, slots: dict[str, Any]) -> dict[str, Any]:
    found = classes.attributes(instance, slots)
    if not all(type(name) is str for name in found):
        raise UnsupportedTypeError("it has an attribute whose name is not a string")
    return found


def _instance_splitter(cls: type, origin: Type) -> Splitter:
    """For an instance of a built-in class that has, beside its contents, a class name and maybe attributes."""
    slots, copy = classes.slots(cls), classes.BASES[classes.base_of(cls)]
    is_tuple_of_fields = origin.core == RECORD or issubclass(cls, records.Record)

    def split(instance: Any) -> Parts:
        content = copy(instance)
        if is_tuple_of_fields and len(content) != len(origin.fields):
            raise UnsupportedTypeError("its length differs from the number of its fields")
        children = content if is_tuple_of_fields else (content,)
        if isinstance(instance, dict) and getattr(instance, "__dict__", None) is instance:
            found: dict[str, Any] = {"__dict__": Marker.MIRROR}
        elif not (found := _attributes(instance, slots)):
            return Parts(origin, None, children)
        elif isinstance(instance, dict):
            found |= {name: Marker.MIRROR for name in found.keys() & content.keys() if content[name] is found[name]}
        return Parts(origin._replace(attributes=tuple(found)), None, (*children, *found.values()))

    return split


def _dataclass_splitter(cls: type, fields: tuple[str, ...]) -> Splitter:
    is_box = pytrees.is_axis_box(cls) and fields[:1] == ("value",)
    origin = Type(BOX if is_box else RECORD, "dataclass", classes.name_of(cls), fields)
    slots, is_node = classes.slots(cls), pytrees.is_node(cls)

    def split(instance: Any) -> Parts:
        found = _attributes(instance, slots)
        if is_node:
            found = pytrees.mark_static(instance, found)
        declared = [found.pop(name, Marker.UNSET) for name in fields]
        return Parts(origin._replace(attributes=tuple(found)) if found else origin, None, (*declared, *found.values()))

    return split
