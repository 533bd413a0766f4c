"""Named tuples whose fields may have any name."""

import operator
import threading
import unicodedata
import weakref
from collections.abc import Iterable
from typing import Any, ClassVar, Self

from nestsave.text import listing, plain
from nestsave.tree import classes
from nestsave.tree.nodes import RECORD, Type


class Record(tuple[Any, ...]):
    """A field is read as `r.name`, `r["name"]` or by position."""

    _origin: ClassVar[Type]  # the type that it saves as
    _fields: ClassVar[tuple[str, ...]]
    _positions: ClassVar[dict[str, int]]

    def __new__(cls, /, *values: Any, **named: Any) -> Self:
        if named or len(values) != len(cls._fields):
            given = dict(enumerate(values)) | {cls._position(name): value for name, value in named.items()}
            if len(given) < len(values) + len(named) or len(given) > len(cls._fields):
                raise TypeError(f"{cls.__name__} takes one value for each of {listing(list(cls._fields))}")
            if missing := [name for at, name in enumerate(cls._fields) if at not in given]:
                raise TypeError(f"{cls.__name__} lacks a value for {listing(missing)}")
            values = tuple(given[at] for at in range(len(given)))
        return tuple.__new__(cls, values)

    @classmethod
    def _position(cls, name: str) -> int:
        if name not in cls._positions:
            raise TypeError(f"{cls.__name__} has no field {name!r}")
        return cls._positions[name]

    @classmethod
    def _make(cls, values: Iterable[Any]) -> Self:
        return cls(*values)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(type(self)._fields, self))

    def _replace(self, /, **changes: Any) -> Self:
        cls, values = type(self), list(self)
        for name, value in changes.items():
            values[cls._position(name)] = value
        changed = cls(*values)
        vars(changed).update(vars(self))
        return changed

    def __getitem__(self, key: Any) -> Any:
        return tuple.__getitem__(self, type(self)._positions[key] if isinstance(key, str) else key)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self)._origin, tuple(self)), vars(self)

    def __repr__(self) -> str:
        pairs = [*zip(type(self)._fields, self), *vars(self).items()]
        return f"{type(self).__name__}({', '.join(f'{plain(name)}={value!r}' for name, value in pairs)})"


_CLASSES: weakref.WeakValueDictionary[tuple[Type, type], type] = weakref.WeakValueDictionary()
_CREATING = threading.Lock()
_RESERVED = {name for name in dir(Record) if name.startswith("_")} | set(Record.__annotations__)


def class_for(origin: Type, base: type = Record) -> Any:
    """The one subclass of `base` whose instances save as `origin`."""
    origin = origin._replace(attributes=())
    with _CREATING:
        cls = _CLASSES.get((origin, base))
        if cls is None:
            members = {
                **(_accessors(origin.fields) if base is Record else {"__reduce_ex__": _reduce}),
                "_origin": origin,
            }
            cls = type(plain(origin.short_name), (base,), members | {"__module__": "nestsave"})
            _CLASSES[origin, base] = cls
    return cls


def origin_of(cls: type) -> Type | None:
    """What a class from `class_for` saves as."""
    origin = vars(cls).get("_origin")
    return origin if isinstance(origin, Type) else None


def _accessors(fields: tuple[str, ...]) -> dict[str, Any]:
    # Python normalises identifiers, so `r.ϵ` asks for "ε".
    positions = {unicodedata.normalize("NFKC", name): at for at, name in enumerate(fields)}
    positions |= {name: at for at, name in enumerate(fields)}
    members: dict[str, Any] = {
        name: property(operator.itemgetter(at))
        for name, at in positions.items()
        if name not in _RESERVED and not (name.startswith("__") and name.endswith("__"))
    }
    return members | {"_fields": fields, "_positions": positions, "__match_args__": fields}


def _reduce(instance: Any, _: int) -> tuple[Any, ...]:
    """Pickle cannot find a class from `class_for` by its name."""
    content = classes.BASES[type(instance).__base__](instance)
    return _restore_subclass, (type(instance)._origin, content), dict(vars(instance))


def _restore_subclass(origin: Type, content: Any) -> Any:
    return classes.copy_as(class_for(origin, type(content)), content)


def _restore(origin: Type, values: tuple[Any, ...]) -> Record:
    return class_for(origin)(*values)


def record(name: str, fields: str | Iterable[str]) -> Any:
    """A class like `collections.namedtuple(name, fields)`, in which any string is a legal field name.

    The same name and fields always give the same class, so records load as themselves in any process.
    """
    names = tuple(fields.replace(",", " ").split() if isinstance(fields, str) else fields)
    if not all(type(text) is str for text in (name, *names)):
        raise TypeError("a record's name and fields must be strings")
    if len(set(names)) < len(names):
        raise ValueError(f"the fields of {name} repeat a name")
    return class_for(Type(RECORD, "record", name, names))
