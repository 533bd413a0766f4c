"""The errors that nestsave raises."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from nestsave.restoring.report import Report


class NestsaveError(Exception):
    """Base of every error about a file's contents or the state to be saved."""


class UnsupportedTypeError(NestsaveError):
    """A value cannot be saved, or cannot be loaded in the way that was asked."""


class CorruptFileError(NestsaveError):
    """A file is damaged, or is not a nestsave file. `paths` lists the damaged tensors, if the rest is sound."""

    paths: Sequence[str] = ()


class MismatchError(NestsaveError):
    """A file or a state does not hold what was asked for. If a target did not fit, `report` has every difference."""

    report: "Report | None" = None


class LimitError(NestsaveError):
    """A state or a file is past one of the format's stated limits."""


class AbsentPathError(MismatchError, KeyError):
    """The mismatch that `file[path]` raises, which callers expect to be a `KeyError`."""

    __str__ = Exception.__str__


@contextmanager
def about(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the user's name for a file on the errors raised inside, so that lower layers need not know it."""
    try:
        yield
    except NestsaveError as error:
        if not hasattr(error, "filename"):
            vars(error)["filename"] = os.fspath(path)
            error.args = (f"{os.fspath(path)}: {error}",)
        raise
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = os.fspath(path)
        raise
