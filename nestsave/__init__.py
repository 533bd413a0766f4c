"""An exact, safe and fast file format for nested model state."""

from nestsave.background import save_async
from nestsave.browsing import File, LazyTensor, Subtree, open
from nestsave.converting import convert
from nestsave.errors import CorruptFileError, LimitError, MismatchError, NestsaveError, UnsupportedTypeError
from nestsave.flat import Axes, ravel, zeros_like
from nestsave.history import History
from nestsave.loading import compare, load, load_into, verify
from nestsave.restoring.report import Report
from nestsave.saving import save
from nestsave.sharding.directories import save_sharded
from nestsave.tree.records import record
from nestsave.tree.registry import register

__all__ = [
    "Axes",
    "CorruptFileError",
    "File",
    "History",
    "LazyTensor",
    "LimitError",
    "MismatchError",
    "NestsaveError",
    "Report",
    "Subtree",
    "UnsupportedTypeError",
    "compare",
    "convert",
    "load",
    "load_into",
    "open",
    "ravel",
    "record",
    "register",
    "save",
    "save_async",
    "save_sharded",
    "verify",
    "zeros_like",
]
