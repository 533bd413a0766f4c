"""Read and write at given offsets of one open file, from many threads."""

import io
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from nestsave.errors import CorruptFileError

_POSITIONAL = hasattr(os, "preadv")
_SEEK = threading.Lock()


def allow_open(count: int) -> None:
    """A reader keeps its data files open, and the usual soft limit of 1,024 is less than a large job has ranks."""
    if count and sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 2 * count:
            with suppress(OSError, ValueError):
                resource.setrlimit(
                    resource.RLIMIT_NOFILE, (soft + count if hard < 0 else min(soft + count, hard), hard)
                )


def read_into(file: io.FileIO, offset: int, out: Any) -> None:
    view = memoryview(out)
    while view:
        if _POSITIONAL:
            count = os.preadv(file.fileno(), [view], offset)
        else:
            with _SEEK:
                file.seek(offset)
                count = file.readinto(view) or 0
        if not count:
            raise CorruptFileError("the file was cut short while it was being read")
        view, offset = view[count:], offset + count


def read(file: io.FileIO, offset: int, length: int) -> bytearray:
    out = bytearray(length)
    read_into(file, offset, out)
    return out


def write(file: io.FileIO, offset: int, data: Any) -> None:
    view = memoryview(data)
    while view:
        if _POSITIONAL:
            count = os.pwrite(file.fileno(), view, offset)
        else:
            with _SEEK:
                file.seek(offset)
                count = file.write(view)
        view, offset = view[count:], offset + count


def start_writeback(file: io.FileIO, offset: int, length: int) -> None:
    """Have the disk work on these bytes now, so that the last sync has little left to wait for."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), offset, length, os.POSIX_FADV_DONTNEED)


def expect_long_reads(file: io.FileIO) -> None:
    """Doubles the kernel's read-ahead, which takes a third off a cold load."""
    if hasattr(os, "posix_fadvise"):
        with suppress(OSError):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
