"""An exact, safe and fast file format for nested model state."""

from nestsave.background import save_async
from nestsave.browsing import File, LazyTensor, Subtree, open
from nestsave.errors import CorruptFileError, LimitError, MismatchError, NestsaveError, UnsupportedTypeError
from nestsave.history import History
from nestsave.loading import load, verify
from nestsave.saving import save
from nestsave.tree.records import record
from nestsave.tree.registry import register

__all__ = [
    "CorruptFileError",
    "File",
    "History",
    "LazyTensor",
    "LimitError",
    "MismatchError",
    "NestsaveError",
    "Subtree",
    "UnsupportedTypeError",
    "load",
    "open",
    "record",
    "register",
    "save",
    "save_async",
    "verify",
]
