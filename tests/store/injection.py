"""Watch the calls that a save makes to the file system, and break one."""

import collections
import contextlib
import ctypes
import errno
import fcntl
import io
import os
import threading
import types

import pytest

_FUNCTIONS = {
    "open": (os, "open"),
    "write": (os, "pwrite"),
    "sync": (os, "fsync"),
    "rename": (os, "replace"),
    "unlink": (os, "unlink"),
    "chmod": (os, "chmod"),
    "advise": (os, "posix_fadvise"),
    "lock": (fcntl, "flock"),
}


def disk_full():
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


class Injector:
    """Calls `fault(kind, number, call)` in place of each call, where `number` counts those of one kind from 0."""

    def __init__(self, fault=lambda kind, number, call: call()):
        self.counts, self.log = collections.Counter(), []  # the log has each call's kind and first argument
        self._fault, self._lock = fault, threading.Lock()

    def _wrap(self, kind, real):
        def wrapped(*args, **options):
            with self._lock:
                number = self.counts[kind]
                self.counts[kind] += 1
                self.log.append((kind, _identity(args[0]) if kind in ("write", "truncate", "sync", "rename") else None))
            try:
                return self._fault(kind, number, lambda: real(*args, **options))
            except OSError as error:
                names = [name for name in args[:2] if isinstance(name, str | os.PathLike)]
                if kind in ("open", "rename", "unlink", "chmod") and names and error.filename is None:
                    error.filename = names[0]  # as the real calls have it
                raise

        return wrapped

    @contextlib.contextmanager
    def active(self):
        library, real_file = ctypes.CDLL, io.FileIO
        allocate = self._wrap("fallocate", library(None).fallocate64)

        def fallocate(*args):
            try:
                return allocate(*args)
            except OSError:
                return -1

        class File(real_file):
            __init__ = self._wrap("open", real_file.__init__)
            write = self._wrap("write", real_file.write)
            truncate = self._wrap("truncate", real_file.truncate)

        with pytest.MonkeyPatch.context() as patch:
            for kind, (module, name) in _FUNCTIONS.items():
                patch.setattr(module, name, self._wrap(kind, getattr(module, name)))
            patch.setattr(io, "FileIO", File)
            own = types.SimpleNamespace(fallocate64=fallocate)
            patch.setattr(ctypes, "CDLL", lambda name, *args, **more: library(name, *args, **more) if name else own)
            yield self


def _identity(file):
    return os.stat(file.fileno() if hasattr(file, "fileno") else file).st_ino
