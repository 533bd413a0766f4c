"""What loads in the place of an object that cannot be rebuilt. Each saves again as the original."""

from dataclasses import dataclass
from typing import Any, NoReturn

from nestsave.errors import UnsupportedTypeError
from nestsave.packing import pack
from nestsave.text import plain
from nestsave.tree import classes, records
from nestsave.tree.nodes import BOX, Type


class _AbsentAttributeError(UnsupportedTypeError, AttributeError):
    """Keeps `hasattr` working on a placeholder."""


@dataclass(frozen=True)
class Placeholder:
    """The name of a function, a class or an opaque static field."""

    name: str

    def __call__(self, *_: Any, **__: Any) -> NoReturn:
        raise UnsupportedTypeError(self._explain())

    def __getattr__(self, attribute: str) -> NoReturn:
        raise AttributeError(attribute) if attribute.startswith("_") else _AbsentAttributeError(self._explain())

    def _explain(self) -> str:
        return f"{self!r} is only a name, since files hold no code; load with like= to get the real object"

    def __repr__(self) -> str:
        return f"<placeholder for {plain(self.name)}>"


@dataclass(frozen=True, eq=False)
class Opaque:
    """A value whose class is not loaded, such as a member of an enum or a `torch.dtype`."""

    origin: Type
    payload: Any

    @property
    def name(self) -> Any:
        return self.payload[0] if self.origin.kind == "enum" else self.origin.name

    @property
    def value(self) -> Any:
        return self.payload[1] if self.origin.kind == "enum" else self.payload

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Opaque) and (self.origin, self.payload) == (other.origin, other.payload)

    def __hash__(self) -> int:
        return hash((self.origin, pack(self.payload)))

    def __repr__(self) -> str:
        if self.origin.kind == "enum":
            return plain(f"{self.origin.short_name}.{self.name}")
        return plain(f"{plain(self.origin.name)}({self.payload!r})")


def container(origin: Type, children: list[Any]) -> Any:
    """A record of the fields or, for a box around one built-in value, a subclass of that value's class."""
    count = len(origin.fields)
    base: Any = type(children[0]) if origin.core == BOX and count == 1 else None
    if base in classes.BASES:
        instance = classes.copy_as(records.class_for(origin, base), children[0])
    else:
        instance = records.class_for(origin)(*children[:count])
    vars(instance).update(classes.attribute_values(instance, origin.attributes, children[count:]))
    return instance
