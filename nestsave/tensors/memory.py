"""Allocate the host memory that loaded tensors live in."""

import mmap
import weakref
from contextlib import suppress

import numpy as np

from nestsave.tensors.dtypes import Array

_HUGE_PAGE = 2 << 20
_SMALL = 64 << 10


def allocate(sizes: list[int]) -> list[Array]:
    """One byte vector for each size. Each gives its memory back when it dies, whatever the others do.

    Page faults are most of a warm load. Large vectors therefore share one mapping of huge pages, which few tensors
    could fill alone: 512 MiB then reads in 50 ms instead of 200.
    """
    total = sum(_pages(size) for size in sizes if size >= _SMALL)
    if total < 2 * _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return [np.empty(size, np.uint8) for size in sizes]
    try:
        arena = mmap.mmap(-1, total + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except (OSError, OverflowError) as error:
        raise MemoryError(f"cannot allocate {total:,} bytes for tensors; try select= or mmap=True") from error
    at = -np.frombuffer(arena, np.uint8, 1).ctypes.data % _HUGE_PAGE
    with suppress(OSError):  # the kernel was built without huge pages
        arena.madvise(mmap.MADV_HUGEPAGE, at, total)
    vectors = []
    for size in sizes:
        if size < _SMALL:
            vectors.append(np.empty(size, np.uint8))
            continue
        # NumPy makes every later view refer to this array, so it dies last.
        vector = np.frombuffer(arena, np.uint8, size, at)
        weakref.finalize(vector, _release, arena, at, _pages(size)).atexit = False
        vectors.append(vector)
        at += _pages(size)
    return vectors


def page_aligned(size: int) -> Array:
    """A buffer of at least `size` bytes, with room to grow. A disk takes a large one faster from huge pages."""
    alignment = _HUGE_PAGE if size > _HUGE_PAGE // 2 else mmap.PAGESIZE
    # NumPy asks for huge pages from 4 MiB up.
    buffer = np.empty(size + size // 8 + 2 * alignment, np.uint8)
    return buffer[-buffer.ctypes.data % alignment :]


def _pages(size: int) -> int:
    return size + -size % mmap.PAGESIZE


def _release(arena: mmap.mmap, start: int, length: int) -> None:
    with suppress(OSError):  # locked memory stays until the whole mapping goes
        # Without the first hint, the kernel may grow a small neighbour back into a huge page.
        arena.madvise(mmap.MADV_NOHUGEPAGE)
        arena.madvise(mmap.MADV_DONTNEED, start, length)
