"""Allocate the host memory that loaded tensors live in. Page faults are most of a warm load."""

import ctypes
import functools
import mmap
import time
import weakref
from contextlib import suppress
from typing import Any

import numpy as np

from nestsave.tensors.dtypes import Array

_HUGE_PAGE = 2 << 20
_SMALL = 64 << 10
_MADV_POPULATE_WRITE = 23
_SLOW_SECONDS = 0.001  # for one huge page: longer than the small pages that it replaces would take
_SLOW_FAULTS = 3


class Arena:
    """One byte vector for each size. Each gives its memory back when it dies, whatever the others do.

    Large vectors share one mapping, so that they can use huge pages, which few tensors could fill alone.
    """

    def __init__(self, sizes: list[int]) -> None:
        self._mapping: mmap.mmap | None = None
        self._addresses = range(0)
        self._slow_faults = 0
        total = sum(_pages(size) for size in sizes if size >= _SMALL)
        if total < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
            self.vectors = [np.empty(size, np.uint8) for size in sizes]
            return
        try:
            self._mapping = mmap.mmap(-1, total + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"cannot allocate {total:,} bytes for tensors; try select= or mmap=True") from error
        base = np.frombuffer(self._mapping, np.uint8, 1).ctypes.data
        at = -base % _HUGE_PAGE
        self._addresses = range(base + at, base + at + total)
        with suppress(OSError):  # the kernel was built without huge pages
            self._mapping.madvise(mmap.MADV_HUGEPAGE, at, total)
        self.vectors = []
        for size in sizes:
            if size < _SMALL:
                self.vectors.append(np.empty(size, np.uint8))
                continue
            # NumPy makes every later view refer to this array, so it dies last.
            self.vectors.append(np.frombuffer(self._mapping, np.uint8, size, at))
            weakref.finalize(self.vectors[-1], _release, self._mapping, at, _pages(size)).atexit = False
            at += _pages(size)

    def populate(self, part: Array) -> None:
        """Fault in a part of a vector with one call, just before it is filled.

        Huge pages are twice as fast as small ones while the kernel has some at hand, and three times as slow once it
        must compact memory or get it back from a hypervisor. Only trying tells which, so slow faults turn them off.
        """
        if self._mapping is None or len(part) < _SMALL or (address := part.ctypes.data) not in self._addresses:
            return
        before, offset = time.thread_time(), address % mmap.PAGESIZE
        _madvise()(address - offset, len(part) + offset, _MADV_POPULATE_WRITE)
        if time.thread_time() - before > _SLOW_SECONDS * -(-len(part) // _HUGE_PAGE):
            self._slow_faults += 1
            if self._slow_faults == _SLOW_FAULTS:
                _madvise()(self._addresses.start, len(self._addresses), mmap.MADV_NOHUGEPAGE)


@functools.cache
def _madvise() -> Any:
    """Unlike `mmap.madvise`, this lets other threads run."""
    function = ctypes.CDLL(None).madvise
    function.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
    return function


def page_aligned(size: int) -> Array:
    """A buffer of at least `size` bytes, with room to grow. A disk takes a large one faster from huge pages."""
    alignment = _HUGE_PAGE if size > _HUGE_PAGE // 2 + _SMALL else mmap.PAGESIZE
    # NumPy asks for huge pages from 4 MiB up.
    buffer = np.empty(size + size // 8 + 2 * alignment, np.uint8)
    return buffer[-buffer.ctypes.data % alignment :]


def _pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _release(mapping: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # locked memory stays until the whole mapping goes
        mapping.madvise(mmap.MADV_DONTNEED, start, length)
        # Otherwise the kernel may grow a small neighbour back into a huge page.
        mapping.madvise(mmap.MADV_NOHUGEPAGE)
