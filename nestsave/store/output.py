"""Gather pieces of a file into aligned runs, which can go to the disk without the page cache.

A durable save through the cache copies every byte into fresh memory, only to evict something else with it. Going
around the cache reaches the disk's own rate, where writing through it took up to twice as long.
"""

import ctypes
import errno
import io
import os
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from nestsave.store import files
from nestsave.store.workers import JOB_BYTES, Scratch
from nestsave.tensors.dtypes import Array

if sys.platform == "linux":
    import fcntl

_UNIT = 64 << 10  # a virtual disk took 1.6 times as long for runs that were aligned only to 4 KiB
_DIRECT_FROM = 8 << 20
_RESERVE = 256 << 20
_SYNC_BYTES = 4 << 20


class Run(NamedTuple):
    start: int
    buffer: Array
    pieces: list[Array]  # for the caller to fill


class Output:
    """Each thread calls `claim` in turn, fills the pieces, calls `link` in the same order, and then `write`.

    `rest` has the bytes between pieces that are known already, by where they end. Others are zeros until `finish`.
    """

    def __init__(self, file: io.FileIO, expected_bytes: int, durable: bool, rest: Mapping[int, bytes]) -> None:
        self._file, self._expected, self._durable, self._rest = file, expected_bytes, durable, rest
        self._rest_written: set[int] = set()
        self._scratch = Scratch()
        self._end = self._reserved = self._unsynced = 0
        self._syncing = threading.Lock()
        self._tail = np.empty(0, np.uint8)  # the last unit, while it is unfinished
        self._late: list[tuple[int, Array]] = []  # HDF5 put these into holes that runs have already passed
        self._direct = durable and expected_bytes >= _DIRECT_FROM and self._set_direct(True)

    def claim(self, extents: list[tuple[int, int]]) -> Run:
        """Memory for pieces at these offsets, with these lengths."""
        start, passed = self._end - self._end % _UNIT, self._end
        self._end = max([passed, *(offset + length for offset, length in extents)])
        buffer = self._scratch.take("run", self._end - start)
        pieces, end = [], passed
        for offset, length in extents:
            if offset < passed:
                self._late.append((offset, np.empty(length, np.uint8)))
                pieces.append(self._late[-1][1])
                continue
            if 0 < len(between := self._rest.get(offset, b"")) == offset - end:
                buffer.data[end - start : offset - start] = between
                self._rest_written.add(offset)
            elif offset > end:
                buffer[end - start : offset - start] = 0
            end = max(end, offset + length)
            pieces.append(buffer[offset - start : offset - start + length])
        if self._direct and self._reserved < min(self._end, self._expected):
            self._reserve(min(self._reserved + _RESERVE, self._expected))
        return Run(start, buffer, pieces)

    def link(self, run: Run) -> None:
        run.buffer[: len(self._tail)] = self._tail
        self._tail = run.buffer[len(run.buffer) - len(run.buffer) % _UNIT :].copy()

    def write(self, run: Run) -> None:
        pages = run.buffer[: len(run.buffer) - len(run.buffer) % _UNIT]
        if not len(pages):
            return
        direct = self._direct
        try:
            files.write(self._file, run.start, pages)
        except OSError as error:
            if not direct or error.errno != errno.EINVAL:
                raise
            self._set_direct(False)  # this file system wants another alignment
            self._direct = False
            files.write(self._file, run.start, pages)
        if self._durable and not self._direct and self._expected > JOB_BYTES:
            files.start_writeback(self._file, run.start, len(pages))
        self._unsynced += len(pages)
        # One thread at a time has the disk empty its own cache, while the others prepare more for it.
        if self._direct and self._unsynced >= _SYNC_BYTES and self._syncing.acquire(blocking=False):
            self._unsynced = 0
            os.fsync(self._file.fileno())
            self._syncing.release()

    def finish(self, rest: Mapping[int, bytes], tables: list[tuple[int, bytes]], length: int) -> None:
        """Write what no run held. From here on the file takes ordinary writes."""
        if self._direct:
            self._set_direct(False)
        between = [(stop - len(data), data) for stop, data in rest.items() if stop not in self._rest_written]
        for offset, data in ((self._end - len(self._tail), self._tail), *self._late, *tables, *between):
            files.write(self._file, offset, data)
        self._file.truncate(length)

    def _set_direct(self, on: bool) -> bool:
        if sys.platform == "linux":
            with suppress(OSError):
                flags = fcntl.fcntl(self._file, fcntl.F_GETFL)
                fcntl.fcntl(self._file, fcntl.F_SETFL, flags | os.O_DIRECT if on else flags & ~os.O_DIRECT)
                return True
        return False

    def _reserve(self, length: int) -> None:
        """Direct writes run in parallel only inside allocated space. A failure here shows again in the write."""
        # Where a file system cannot do this, `os.posix_fallocate` would write to every block instead.
        allocate = getattr(ctypes.CDLL(None), "fallocate64", None)
        if allocate is not None:
            allocate(self._file.fileno(), 0, ctypes.c_int64(self._reserved), ctypes.c_int64(length - self._reserved))
        self._reserved = length
