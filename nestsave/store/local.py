"""A local file or directory, with the interface that a URL shares."""

import errno
import os
import re
import stat
from collections.abc import Hashable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self


class Status(NamedTuple):
    size: int
    modified: int  # in nanoseconds
    version: Hashable  # changes when the file does; None if the store cannot promise that


class Place(os.PathLike[str]):
    """A local path, and the interface that a URL shares. `os.fspath` gives the name to show in a message."""

    is_local = True

    def __init__(self, name: str) -> None:
        self.name = name
        self.path = os.path.expanduser(name) if name.startswith("~") else name

    def __fspath__(self) -> str:
        return self.name

    __str__ = __fspath__

    def __repr__(self) -> str:
        return repr(self.name)

    @property
    def basename(self) -> str:
        return os.path.basename(self.path)

    def join(self, name: str) -> Self:
        return type(self)(os.path.join(self.name, name))

    def parent(self) -> Self:
        return type(self)(os.path.dirname(self.name) or os.curdir)

    def absolute(self) -> Self:
        """The same place, whatever the working directory becomes."""
        return type(self)(os.path.join(os.getcwd(), self.path))

    def resolved(self) -> Self:
        """Where symbolic links lead."""
        return type(self)(os.path.realpath(self.path))

    def exists(self) -> bool:
        return os.path.lexists(self.path)

    def is_directory(self) -> bool:
        return os.path.isdir(self.path)

    def is_file(self) -> bool:
        return os.path.isfile(self.path)

    def status(self) -> Status:
        return _status(os.stat(self.path))

    def names(self) -> list[str]:
        """What a directory holds: nothing, if there is no such directory."""
        try:
            return os.listdir(self.path)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self, pattern: re.Pattern[str] | None = None) -> dict[str, Status]:
        """The files in a directory, or those whose whole name matches. A store gives them in one listing."""
        found = {}
        for name in self.names():
            if pattern is None or pattern.fullmatch(name):
                with suppress(FileNotFoundError):  # a running job has just removed it
                    if stat.S_ISREG((status := os.stat(os.path.join(self.path, name))).st_mode):
                        found[name] = _status(status)
        return found

    def fetch(self, start: int, stop: int) -> bytes:
        """Some bytes of a file, or fewer at its end."""
        with open(self.path, "rb") as file:
            file.seek(start)
            return file.read(stop - start)

    def remove(self) -> None:
        """Remove a file, if it is there."""
        with suppress(FileNotFoundError):
            os.unlink(self.path)

    def make_directory(self) -> None:
        """Make this directory and those above it, so that they last through a power cut."""
        missing = [path for path in (Path(self.path), *Path(self.path).parents) if not path.exists()]
        os.makedirs(self.path, exist_ok=True)
        for path in missing:
            Place(str(path.parent)).sync()

    def sync(self) -> None:
        """Sync a file or a directory. A rename lasts through a power cut only once its directory is synced."""
        try:
            descriptor = os.open(self.path, os.O_RDONLY)
        except PermissionError:  # Windows, or a directory that may be written and not listed
            return
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.ENOTSUP):
                raise
        finally:
            os.close(descriptor)


def _status(status: os.stat_result) -> Status:
    return Status(status.st_size, status.st_mtime_ns, (status.st_ino, status.st_ctime_ns))
