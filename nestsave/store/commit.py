"""Replace a file in one step, so that a reader sees the old contents or the new."""

import errno
import io
import itertools
import os
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import cast

from xxhash import xxh3_64_hexdigest

from nestsave.progress import Meter
from nestsave.store import places, transfers
from nestsave.store.local import Place
from nestsave.store.urls import Url

if sys.platform != "win32":
    import fcntl

_SUFFIX = ".nestsave-tmp"
_UPLOAD = ".upload."
_SEARCHED = 10_000  # entries of a directory, so that a save into a huge one stays quick
_turns: set[tuple[int, str]] = set()


def replacing(
    path: str | os.PathLike[str], *, durable: bool, meter: Meter | None = None
) -> AbstractContextManager[io.FileIO]:
    """A new file that takes the place of `path` if the block ends without an error, and vanishes otherwise.

    For a URL it is a local scratch file, and `meter` counts its upload.
    """
    place = places.of(path)
    return _renaming(place, durable) if place.is_local else _uploading(cast(Url, place), meter or Meter())


@contextmanager
def _uploading(url: Url, meter: Meter) -> Iterator[io.FileIO]:
    url.require_replaceable()
    directory = Place(tempfile.gettempdir())
    clear_leftovers(directory, _UPLOAD)
    file = None
    try:
        while file is None:
            file = _claim(directory.join(f"{_UPLOAD}{os.urandom(8).hex()}{_SUFFIX}").path, 0o600)
        yield file
        transfers.upload(str(file.name), url, meter)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and error.filename != url.name:
            problem = f"{error.strerror} for the scratch file in {directory}; set TMPDIR to a larger place"
            raise OSError(error.errno, problem, url.name) from None
        raise
    finally:
        if file is not None:
            file.close()
            Place(str(file.name)).remove()


@contextmanager
def _renaming(path: Place, durable: bool) -> Iterator[io.FileIO]:
    target = os.path.realpath(path.path)
    directory, name = os.path.split(target)
    prefix = f".{xxh3_64_hexdigest(os.fsencode(name))}."
    temporary = ""
    try:
        if path.name.endswith(("/", os.sep)):
            raise IsADirectoryError(errno.EISDIR, "Names a directory; give the path of a file", target)
        old = _replaceable(target)
        clear_leftovers(Place(directory), prefix)
        file = None
        while file is None:
            temporary = os.path.join(directory, f"{prefix}{os.urandom(8).hex()}{_SUFFIX}")
            file = _claim(temporary, 0o666 if old is None else 0o600)
        with file:
            yield file
            if old is not None:
                _inherit(temporary, old)
            if durable:
                os.fsync(file.fileno())
            # Network file systems report a failed write on close. Closing a copy asks for that, and keeps the lock.
            os.close(os.dup(file.fileno()))
            if sys.platform == "win32":
                file.close()
            os.replace(temporary, target)
        if durable:
            Place(directory).sync()
    except BaseException as error:
        with suppress(OSError):
            os.unlink(temporary)
        if isinstance(error, OSError) and error.filename in (temporary, target, directory):
            raise type(error)(error.errno, error.strerror, os.fspath(path)) from None
        raise


@contextmanager
def locked(directory: Place) -> Iterator[bool]:
    """Take turns with other writers in a directory, where the file system has locks.

    Gives False to a signal handler that has interrupted this thread's own turn, and would wait for ever.
    """
    if (turn := (threading.get_ident(), directory.name)) in _turns:
        yield False
        return
    with ExitStack() as stack:
        stack.callback(_turns.discard, turn)
        _turns.add(turn)
        if sys.platform != "win32" and directory.is_local:
            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(directory.path, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                # Closing would not unlock while a forked child has the descriptor too.
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)
        yield True


def clear_leftovers(directory: Place, prefix: str = ".") -> None:
    """Remove the temporary files of killed saves. A running save holds a lock on its own."""
    if not directory.is_local:
        return
    with suppress(OSError), os.scandir(directory.path) as entries:
        for entry in itertools.islice(entries, _SEARCHED):
            if entry.name.startswith(prefix) and entry.name.endswith(_SUFFIX) and entry.is_file(follow_symlinks=False):
                with suppress(OSError), io.FileIO(entry.path, "r+") as file:
                    if _lock(file):
                        os.unlink(entry.path)


def _lock(file: io.FileIO) -> bool:
    """Whether the file system has locks. Raises `BlockingIOError` if another process holds this one."""
    if sys.platform == "win32":
        return False
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise
    except OSError:
        return False
    return True


def _claim(temporary: str, mode: int) -> io.FileIO | None:
    """Create and lock a file, unless another save takes it for a leftover between the two."""
    file = io.FileIO(temporary, "x", opener=lambda name, flags: os.open(name, flags, mode))
    with suppress(BlockingIOError):
        if not _lock(file) or os.path.exists(temporary):
            return file
    file.close()
    return None


def _replaceable(target: str) -> os.stat_result | None:
    try:
        old = os.stat(target)
    except FileNotFoundError:
        return None
    if stat.S_ISDIR(old.st_mode):
        raise IsADirectoryError(errno.EISDIR, "Is a directory; give the path of a file", target)
    if not stat.S_ISREG(old.st_mode):
        raise OSError(errno.EINVAL, "Not a regular file", target)
    if not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), target)
    return old


def _inherit(temporary: str, old: os.stat_result) -> None:
    if sys.platform != "win32":
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):  # each needs a privilege that the user may lack
                os.chown(temporary, owner, group)
    with suppress(OSError):  # the file system has no modes
        os.chmod(temporary, stat.S_IMODE(old.st_mode))
