"""Save in the background, from a private snapshot."""

import concurrent.futures
import dataclasses
import mmap
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from nestsave import pending, saving
from nestsave.errors import about
from nestsave.progress import Progress
from nestsave.saving import Contents
from nestsave.sharding import directories, shares
from nestsave.store import places
from nestsave.store.workers import Crew, thread_count
from nestsave.store.writer import Options
from nestsave.tensors import source, staging
from nestsave.tensors.dtypes import Array
from nestsave.tensors.source import Source
from nestsave.tree.select import Patterns

_PIECE = 16 << 20
_SMALL = 64 << 10
_MADV_FREE, _MADV_WIPEONFORK = 8, 18  # Linux has them even where Python was built without their names


def save_async(
    path: str | os.PathLike[str],
    state: Any,
    *,
    select: Patterns | None = None,
    metadata: Mapping[Any, Any] | None = None,
    progress: Progress = False,
    sharded: bool | None = None,
    storage_options: places.StorageOptions = None,
    **options: Any,
) -> concurrent.futures.Future[None]:
    """Like `save`, but returns as soon as `state` is copied. It first waits for any earlier background save.

    It is like `save_sharded` instead if `sharded` is True, or by default if a tensor is sharded over processes.
    A failure is raised by the future's `result`. If nothing asks for that, the next save or the exit reports it.
    """
    saving.check_path(path, "save_async(path, state)")
    path = places.of(path, storage_options)
    checked, absolute = Options(**options), path.absolute()

    def collect() -> Contents:
        with about(path):
            return shares.collect(state, select, metadata, sharded)

    def write(contents: Contents) -> None:
        with about(absolute):
            if isinstance(contents, shares.Share):
                directories.write(absolute, contents, checked, progress)
            else:
                saving.write(absolute, contents, checked, progress)

    return start(collect, write, checked.threads)


def start(
    collect: Callable[[], Contents], write: Callable[[Contents], None], threads: int | None
) -> concurrent.futures.Future[None]:
    def prepare() -> Callable[[], None]:
        live = collect()
        copied = dataclasses.replace(live, sources=_SNAPSHOT.take(live.sources, thread_count(threads, least=1)))

        def work() -> None:
            try:
                write(copied)
            finally:
                _SNAPSHOT.rest()

        return work

    return pending.start(prepare)


class _Snapshot:
    """Memory that one save after another copies into, since new pages would take longer to get than to fill."""

    def __init__(self) -> None:
        self._mapping: mmap.mmap | None = None
        self._buffers: dict[bool, Array] = {}  # by whether it is pinned

    def take(self, sources: list[Source], threads: int) -> list[Source]:
        copies: list[Any] = [None] * len(sources)
        members: dict[bool, list[int]] = {False: [], True: []}
        gpu = 0
        for number, tensor in enumerate(sources):
            if isinstance(tensor, np.ndarray) and tensor.nbytes < _SMALL:
                copies[number] = tensor.copy()
            elif not isinstance(tensor, np.ndarray) and tensor.gpu is not None:
                members[True].append(number)
                gpu = tensor.gpu
            else:
                members[False].append(number)
        pieces = []
        for is_pinned, numbers in members.items():
            sizes = [sources[number].nbytes + -sources[number].nbytes % 64 for number in numbers]
            buffer, at = self._buffer(sum(sizes), gpu if is_pinned else None), 0
            for number, size in zip(numbers, sizes):
                tensor, out = sources[number], buffer[at : at + sources[number].nbytes]
                copies[number], at = np.ndarray(tensor.shape, tensor.dtype, out), at + size
                step = max(_PIECE - _PIECE % max(tensor.dtype.itemsize, 1), tensor.dtype.itemsize)
                pieces += [(tensor, start, out[start : start + step]) for start in range(0, len(out), step)]
        with staging.session():
            Crew(pieces, threads).run(lambda _, piece: source.fill(*piece))
        return copies

    def _buffer(self, size: int, gpu: int | None) -> Array:
        is_pinned = gpu is not None
        if is_pinned not in self._buffers or not size <= len(self._buffers[is_pinned]) <= 2 * size:
            self._buffers.pop(is_pinned, None)
            self._buffers[is_pinned] = self._pageable(size) if gpu is None or not size else staging.pinned(size, gpu)
        return self._buffers[is_pinned]

    def _pageable(self, size: int) -> Array:
        self._mapping = None
        if not size or not hasattr(mmap, "MADV_HUGEPAGE"):
            return np.empty(size, np.uint8)
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):
            # A forked data loader must not make each page copy-on-write.
            self._mapping.madvise(_MADV_WIPEONFORK)
            self._mapping.madvise(mmap.MADV_HUGEPAGE)
        return np.frombuffer(self._mapping, np.uint8)

    def rest(self) -> None:
        """Until the next snapshot, the system may take these pages if it runs short."""
        if self._mapping is not None:
            with suppress(OSError):
                self._mapping.madvise(_MADV_FREE)


_SNAPSHOT = _Snapshot()
