"""Leaves that live inside a node: everyday values, generators, enums, names of code, and the keys of maps."""

import datetime as dt
import enum
import functools
import importlib
import pathlib
import random
import sys
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import numpy as np

from nestsave import limits
from nestsave.errors import UnsupportedTypeError
from nestsave.packing import check_payload, pack, require
from nestsave.tensors import dtypes, libraries
from nestsave.tree import classes, generators
from nestsave.tree.classes import Marker
from nestsave.tree.nodes import OMITTED, PLAIN, SCALARS, VALUE, Parts, Type
from nestsave.tree.standins import Opaque, Placeholder

# The only classes that load as themselves. Calling one, as a defaultdict does, is harmless.
BUILTIN_CLASSES = (bool, int, float, complex, str, bytes, list, tuple, dict, set, frozenset)


class _Codec(NamedTuple):
    encode: Callable[[Any], Any]
    decode: Callable[[Any, Any], Any]  # from the module that starts the codec's name, and the payload


class _AbsentZoneError(Exception):
    """This machine's time zone database lacks a zone."""


def _zone(zone: Any) -> Any:
    if zone is None:
        return None
    if type(zone) is dt.timezone:
        offset, *name = zone.__getinitargs__()  # type: ignore[attr-defined]
        return [offset // dt.timedelta(microseconds=1), *name]
    if classes.name_of(type(zone)) == "zoneinfo:ZoneInfo" and zone.key:
        return zone.key
    raise UnsupportedTypeError("its time zone is neither a datetime.timezone nor a named zoneinfo.ZoneInfo")


@functools.cache
def _known_zones() -> set[str]:
    return importlib.import_module("zoneinfo").available_timezones()


def _build_zone(zone: Any) -> Any:
    if isinstance(zone, str):
        if zone not in _known_zones():
            raise _AbsentZoneError
        return sys.modules["zoneinfo"].ZoneInfo(zone)
    return zone and dt.timezone(dt.timedelta(microseconds=zone[0]), *zone[1:])


def _clock(cls: Any) -> _Codec:
    return _Codec(
        lambda x: [x.replace(tzinfo=None).isoformat(), x.fold, _zone(x.tzinfo)],
        lambda _, x: cls.fromisoformat(x[0]).replace(fold=x[1], tzinfo=_build_zone(x[2])),
    )


def _members(cls: type) -> _Codec:
    def encode(members: Any) -> list[Any]:
        limits.check("the number of members", len(members), limits.NODES)
        return sorted(map(encode_key, members), key=pack)

    return _Codec(encode, lambda _, x: cls(map(decode_key, x)))


def _constant(module: Any, name: str, cls: type) -> Any:
    found = vars(module).get(name)
    return found if type(found) is cls else None


def _torch_constant(cls_name: str) -> _Codec:
    return _Codec(lambda x: str(x).removeprefix("torch."), lambda torch, x: _constant(torch, x, vars(torch)[cls_name]))


def _numpy_scalar(value: Any) -> Any:
    if isinstance(value, np.character):  # an array would drop trailing NULs
        return classes.BASES[str if isinstance(value, str) else bytes](value)
    return [dtypes.encode(value.dtype), value.tobytes()]


def _build_numpy_scalar(_: Any, payload: Any) -> Any:
    if not isinstance(payload, list):
        return np.str_(payload) if isinstance(payload, str) else np.bytes_(payload + b"")
    return np.ndarray((), dtypes.real(dtypes.decode(payload[0])), bytearray(payload[1] + b""))[()]


def _numpy_dtype(dtype: Any) -> Any:
    return dtype.char if dtype.char in "OT" else dtypes.encode(dtype)


def _build_numpy_dtype(_: Any, payload: Any) -> Any:
    return np.dtype(payload) if payload in ("O", "T") else dtypes.real(dtypes.decode(payload))


_CODECS = {
    "builtins.bytearray": _Codec(bytes, lambda _, x: bytearray(x + b"")),
    "builtins.complex": _Codec(lambda x: [x.real, x.imag], lambda _, x: complex(*x)),
    "builtins.ellipsis": _Codec(lambda _: None, lambda *_: ...),
    "builtins.frozenset": _members(frozenset),
    "builtins.range": _Codec(lambda x: [x.start, x.stop, x.step], lambda _, x: range(*x)),
    "builtins.set": _members(set),
    "builtins.tuple": _Codec(lambda x: list(map(encode_key, x)), lambda _, x: tuple(map(decode_key, x))),
    "builtins.type": _Codec(lambda x: x.__name__, lambda _, x: {cls.__name__: cls for cls in BUILTIN_CLASSES}[x]),
    "datetime.date": _Codec(dt.date.isoformat, lambda _, x: dt.date.fromisoformat(x)),
    "datetime.datetime": _clock(dt.datetime),
    "datetime.time": _clock(dt.time),
    "datetime.timedelta": _Codec(lambda x: [x.days, x.seconds, x.microseconds], lambda _, x: dt.timedelta(*x)),
    "datetime.timezone": _Codec(_zone, lambda _, x: _build_zone(x)),
    "decimal.Decimal": _Codec(str, lambda module, x: module.Decimal(x + "")),
    "fractions.Fraction": _Codec(lambda x: [x.numerator, x.denominator], lambda module, x: module.Fraction(x[0], x[1])),
    "pathlib.Path": _Codec(pathlib.Path.as_posix, lambda _, x: pathlib.Path(x)),
    "pathlib.PurePosixPath": _Codec(str, lambda _, x: pathlib.PurePosixPath(x)),
    "pathlib.PureWindowsPath": _Codec(str, lambda _, x: pathlib.PureWindowsPath(x)),
    "random.Random": _Codec(generators.python_state, lambda _, x: generators.python_generator(x)),
    "uuid.UUID": _Codec(str, lambda module, x: module.UUID(x)),
    "numpy.BitGenerator": _Codec(generators.bits_state, lambda _, x: generators.bit_generator(x)),
    "numpy.Generator": _Codec(
        lambda x: generators.bits_state(x.bit_generator), lambda _, x: np.random.Generator(generators.bit_generator(x))
    ),
    "numpy.RandomState": _Codec(generators.legacy_state, lambda _, x: generators.legacy_generator(x)),
    "numpy.dtype": _Codec(_numpy_dtype, _build_numpy_dtype),
    "numpy.scalar": _Codec(_numpy_scalar, _build_numpy_scalar),
    "numpy.type": _Codec(lambda x: _numpy_dtype(np.dtype(x)), lambda _, x: _build_numpy_dtype(np, x).type),
    "jax.type": _Codec(lambda x: x.dtype.name, lambda jax, x: _constant(jax.numpy, x, type(jax.numpy.float32))),
    "torch.Generator": _Codec(generators.torch_state, generators.torch_generator),
    "torch.Size": _Codec(list, lambda torch, x: torch.Size(x)),
    "torch.device": _Codec(str, lambda torch, x: torch.device(x + "")),
    "torch.dtype": _torch_constant("dtype"),
    "torch.layout": _torch_constant("layout"),
    "torch.memory_format": _torch_constant("memory_format"),
}
GENERATORS = ("random.Random", "numpy.BitGenerator", "numpy.Generator", "numpy.RandomState", "torch.Generator")


def _codec_name(cls: type) -> str | None:
    if issubclass(cls, np.generic):
        return "numpy.scalar" if cls.__module__.startswith(("numpy", "ml_dtypes")) else None
    if issubclass(cls, np.dtype):
        return "numpy.dtype"
    if cls in (pathlib.PosixPath, pathlib.WindowsPath):
        return "pathlib.Path"
    package, name = str(cls.__module__).partition(".")[0], cls.__qualname__
    name = "BitGenerator" if package == "numpy" and name in generators.BIT_GENERATORS else name
    return f"{package}.{name}" if f"{package}.{name}" in _CODECS and cls is not type else None


def builtin(name: str, value: Any) -> Parts:
    return Parts(Type(VALUE, "builtin", name), _CODECS[name].encode(value))


def _enum(member: enum.Enum) -> Parts:
    try:
        value = encode_key(member._value_)
    except UnsupportedTypeError:
        value = None
    return Parts(Type(VALUE, "enum", classes.name_of(type(member))), [member._name_, value])


def splitter(cls: type) -> Callable[[Any], Parts] | None:
    """How to erase instances of a class, if they are values."""
    if cls is Placeholder:
        return lambda placeholder: code(placeholder.name)
    if cls is Opaque:
        return lambda opaque: Parts(opaque.origin, opaque.payload)
    if cls is Marker:
        return lambda marker: Parts(Type(VALUE, marker.value))
    if issubclass(cls, enum.Enum):
        return _enum
    name = _codec_name(cls)
    return functools.partial(builtin, name) if name else None


def code(name: str) -> Parts:
    return Parts(Type(VALUE, "code"), name)


def of_class(cls: Any) -> Parts | None:
    """A class that people use as a value, such as `jnp.float32`."""
    if any(cls is known for known in BUILTIN_CLASSES):
        return builtin("builtins.type", cls)
    if type(cls) is type and issubclass(cls, np.generic) and cls in np.sctypeDict.values():
        return builtin("numpy.type", cls)
    if type(cls) is type(getattr(sys.modules.get("jax.numpy"), "float32", None)):
        return builtin("jax.type", cls)
    return None


def of_module(module: Any) -> Parts:
    if module is random:
        return builtin("random.Random", module)
    if module is sys.modules.get("numpy.random"):
        return builtin("numpy.RandomState", module)
    return code(module.__name__)


def encode_key(key: Any) -> Any:
    """A key of a map, or a member of a set: a plain scalar, or `[kind, name, payload]`."""
    if type(key) in SCALARS:
        return key
    if type(key) in (tuple, frozenset):
        _check_nesting(key, (tuple, frozenset))  # before the recursion below
    split = splitter(type(key))
    parts = split(key) if split else of_class(key)
    if parts is None or parts.type.name in GENERATORS:
        raise UnsupportedTypeError(
            f"it has a key or member of type {type(key).__qualname__}; use built-in values, enums or tuples of them"
        )
    return _within_limits([parts.type.kind, parts.type.name, parts.payload])


def _within_limits(key: list[Any]) -> list[Any]:
    _check_nesting(key, (list, dict))
    # Building and hashing some values, such as a fraction, takes time that grows faster than their size.
    limits.check("the size of a key that is no plain value", len(pack(key)), limits.KEY_BYTES)
    return key


def encode_keys(mapping: Any) -> list[Any]:
    keys = list(mapping)
    return keys if SCALARS.issuperset(map(type, keys)) else list(map(encode_key, keys))


def decode_key(key: Any, imports: Collection[str] = ()) -> Any:
    if type(key) in SCALARS:
        return key
    kind, name, payload = _within_limits(key)
    require(type(kind) is type(name) is str, "a key has no type")
    value = build(Type(VALUE, kind, name), payload, imports)
    hash(value)
    return value


def decode_keys(keys: list[Any], imports: Collection[str] = ()) -> list[Any]:
    return keys if SCALARS.issuperset(map(type, keys)) else [decode_key(key, imports) for key in keys]


def _check_nesting(key: Any, nests: tuple[type, ...]) -> None:
    level, depth = [key], 1
    while level := [x for each in level for x in (each.values() if type(each) is dict else each) if type(x) in nests]:
        depth += 1
        limits.check_running("the nesting of a key, in which a tuple counts twice,", depth, limits.KEY_NESTING)


def module(name: str, imports: Collection[str]) -> Any:
    """A module from our own fixed list. A framework is imported only if it is in `imports` and installed."""
    if name in ("torch", "jax") and not (name in imports and libraries.installed(name)):
        return sys.modules.get(name)
    return importlib.import_module(name)


def build(origin: Type, payload: Any, imports: Collection[str] = ()) -> Any:
    """The value of a leaf, or a stand-in where its class is not at hand."""
    value = None
    if origin in (PLAIN, OMITTED):
        require(type(payload) in SCALARS, "a plain value is not a scalar")
        return payload
    if origin.kind in (Marker.UNSET.value, Marker.MIRROR.value):
        return Marker(origin.kind)
    if origin.kind == "code":
        return Placeholder(payload + "")
    if origin.kind == "enum":
        value = enum_member(classes.find(origin.name), *payload)
    elif origin.kind == "builtin" and origin.name in _CODECS:
        owner = module(origin.name.partition(".")[0], imports)
        try:
            value = owner and _CODECS[origin.name].decode(owner, payload)
        except _AbsentZoneError:
            value = None
    if value is not None:
        return value
    check_payload(payload)
    return Opaque(origin, payload)


def enum_member(cls: Any, name: str | None, value: Any) -> enum.Enum | None:
    if cls is None or not issubclass(cls, enum.Enum):
        return None
    found = classes.member(cls, "_member_map_").get(name)
    if found is None and issubclass(cls, enum.Flag) and type(value) is int:
        try:
            found = vars(enum.Flag)["_missing_"].__func__(cls, value)
        except ValueError:
            return None
    return found if found is not None and pack(_enum(found).payload) == pack([name, value]) else None
