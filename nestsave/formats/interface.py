"""What a format's module provides, and how it reports the parts of a file that it cannot read."""

import importlib
import io
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol

from nestsave.errors import CorruptFileError, LimitError, NestsaveError
from nestsave.progress import Meter
from nestsave.saving import Contents
from nestsave.store import commit
from nestsave.store.local import Place
from nestsave.store.writer import Options
from nestsave.text import plain
from nestsave.tree.nodes import VALUE, Type
from nestsave.tree.standins import Opaque

# Never in a file. The payload is the reason, which becomes an error only if `at` and `select` keep the node.
UNSUPPORTED = Type(VALUE, "unreadable", "unsupported")
DAMAGED = Type(VALUE, "unreadable", "damaged")
AGAIN = "copy or download it again"
_NUMBER = re.compile("([0-9]+)")


@dataclass(frozen=True)
class Imported:
    """A plain tree. Its tensors are `Deferred` or mapped from the file, so that none is read before it is wanted."""

    state: Any
    metadata: dict[Any, Any] = field(default_factory=dict)
    files: tuple[str, ...] = ()  # where the bytes are, if that is not the path itself


@dataclass(frozen=True)
class Export:
    place: Place
    contents: Contents
    options: Options
    meter: Meter
    shard_bytes: int
    losses: list[str] = field(default_factory=list)  # for the writer to add to: what the format could not keep

    def replacing(self, place: Place | None = None) -> AbstractContextManager[io.FileIO]:
        """A new file for the destination, or for another place beside it."""
        return commit.replacing(place or self.place, durable=self.options.durable, meter=self.meter)


class Adapter(Protocol):
    def read(self, path: str, resources: ExitStack) -> Imported:
        """`resources` stays open for as long as the tensors may be read."""

    def write(self, export: Export) -> None:
        """Only formats that have extensions in `FORMATS` provide this."""


def unsupported(reason: str) -> Opaque:
    return Opaque(UNSUPPORTED, plain(reason, 400))


def damaged(reason: str) -> Opaque:
    return Opaque(DAMAGED, plain(reason, 400))


def is_unreadable(value: Any) -> bool:
    return isinstance(value, Opaque) and value.origin in (UNSUPPORTED, DAMAGED)


def in_natural_order(entries: dict[str, Any]) -> dict[str, Any]:
    """For formats whose names have no order of their own: `h.2` goes before `h.10`."""

    def key(name: str) -> list[Any]:
        parts: list[Any] = _NUMBER.split(name)
        parts[1::2] = [(len(part), part) for part in parts[1::2]]
        return parts

    return {name: entries[name] for name in sorted(entries, key=key)}


def truncated(found: int, expected: int) -> CorruptFileError:
    return CorruptFileError(f"the file is truncated: it has {found:,} of at least {expected:,} bytes; {AGAIN}")


def cause(error: BaseException) -> str:
    return plain(" ".join(str(error).split()).rstrip(".") or type(error).__name__, 300)


@contextmanager
def decoding(name: str) -> Iterator[None]:
    """Whatever a parser raises, the cause is that the file is not valid."""
    try:
        yield
    except (NestsaveError, MemoryError, ImportError):
        raise
    except RecursionError:
        raise LimitError(f"this {name} file is nested too deeply for its parser") from None
    except Exception as error:
        if isinstance(error, OSError) and error.errno is not None and error.filename is not None:
            raise
        raise CorruptFileError(f"this {name} file is truncated or damaged ({cause(error)}); {AGAIN}") from error


def need(module: str, path: str, extra: str = "convert") -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        message = f"{plain(path)}: this format needs the module {module}; run pip install 'nestsave[{extra}]'"
        raise ModuleNotFoundError(message, name=module) from error
