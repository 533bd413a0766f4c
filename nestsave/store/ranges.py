"""Read a file at a URL with few range requests."""

import errno
import io
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from nestsave.errors import CorruptFileError
from nestsave.store import header, identify
from nestsave.store.index import Block
from nestsave.store.local import Place
from nestsave.store.workers import Crew

REQUESTS = 10  # in flight by default, which is as many connections as s3fs opens
REQUEST_BYTES = 16 << 20
FIRST_BYTES = 16 << 10  # all of a small file
_GAP = 64 << 10  # unwanted bytes that cost less than another request

Span = tuple[int, int]


class ReplacedError(OSError):
    def __init__(self, place: Place) -> None:
        super().__init__(errno.ESTALE, "It was replaced while it was being read; read it again", place.name)

    def __reduce__(self) -> tuple[Any, ...]:
        return OSError, (self.errno, self.strerror, self.filename)


@dataclass
class Run:
    """One request, and the positions of the spans that it covers."""

    start: int
    stop: int
    members: list[int] = field(default_factory=list)


def merged(spans: Sequence[Span], longest: float) -> list[Run]:
    runs: list[Run] = []
    for at in sorted(range(len(spans)), key=spans.__getitem__):
        start, stop = spans[at]
        if not runs or start - runs[-1].stop > _GAP or stop - runs[-1].start > longest:
            runs.append(Run(start, stop))
        runs[-1].stop = max(runs[-1].stop, stop)
        runs[-1].members.append(at)
    return runs


def block_runs(blocks: Sequence[Block], longest: int) -> Iterator[Run]:
    """Requests for some blocks, each within one file."""
    by_file = sorted(range(len(blocks)), key=lambda at: blocks[at].file)
    for _, group in itertools.groupby(by_file, lambda at: blocks[at].file):
        own = list(group)
        for run in merged([(blocks[at].offset, blocks[at].offset + blocks[at].stored) for at in own], longest):
            yield Run(run.start, run.stop, [own[member] for member in run.members])


class RemoteFile(io.RawIOBase):
    """Each request may meet another version. The caller checks every byte against the header's chain of checksums."""

    def __init__(self, place: Place, first_bytes: int = identify.SNIFFED_BYTES) -> None:
        self._place = place
        self._first = place.fetch(0, first_bytes)
        # The header gives the length, which saves a request. Reading the last byte shows whether that is right.
        is_whole = len(self._first) != first_bytes
        self.header = self._decode(len(self._first) if is_whole else None)
        if not is_whole and self.header.length <= first_bytes:
            self._decode(place.status().size)

    def _decode(self, length: int | None) -> header.Header:
        return header.decode(self._first[: identify.SNIFFED_BYTES], length, self._place.name)

    def fileno(self) -> int:
        raise OSError(errno.ENOTSUP, "A URL has no file descriptor")

    def require_unchanged(self) -> None:
        """Tell a replaced file from a damaged one."""
        if self._place.fetch(0, header.SIZE)[: header.SIZE] != self._first[: header.SIZE]:
            raise ReplacedError(self._place)

    def fetch(self, start: int, stop: int) -> memoryview:
        if stop <= len(self._first) or start == stop:
            return memoryview(self._first)[start:stop]
        data = self._place.fetch(start, stop + (stop == self.header.length))
        if len(data) != stop - start:
            self.require_unchanged()
            self._decode(self._place.status().size)
            raise CorruptFileError(f"the store sent {len(data):,} bytes for a range of {stop - start:,}")
        return memoryview(data)

    def tables(self) -> list[bytearray]:
        """In at most three requests."""
        spans = [(table.offset, table.offset + table.length) for table in self.header.tables]
        with_end = [*spans, (self.header.length - 1, self.header.length)]
        chosen = with_end if len(merged(with_end, math.inf)) <= len(spans) else spans
        found = dict(self._each(chosen, math.inf, REQUESTS))
        return [bytearray(found[at]) for at in range(len(spans))]

    def pieces(self, spans: Iterable[Span], requests: int) -> Iterator[memoryview]:
        """The bytes of ascending spans."""
        return (data for _, data in self._each(list(spans), REQUEST_BYTES, requests))

    def _each(self, spans: Sequence[Span], longest: float, requests: int) -> Iterator[tuple[int, memoryview]]:
        runs, fetched = merged(spans, longest), dict[int, memoryview]()
        for first in range(0, len(runs), requests):
            batch = runs[first : first + requests]
            Crew(batch, requests).run(lambda at, run: fetched.__setitem__(at, self.fetch(run.start, run.stop)))
            for at, run in enumerate(batch):
                for member in run.members:
                    yield member, fetched[at][spans[member][0] - run.start : spans[member][1] - run.start]


class Window:
    """Serves one thread the blocks that it is about to read. The first to be read brings its neighbours with it."""

    def __init__(self, blocks: Sequence[Block]) -> None:
        runs = block_runs(blocks, REQUEST_BYTES)
        self._stops = {(blocks[at].file, blocks[at].offset): run.stop for run in runs for at in run.members}
        self._file, self._start, self._data = -1, 0, memoryview(b"")

    def read_into(self, file: RemoteFile, block: Block, out: Any) -> None:
        at = block.offset - self._start
        if block.file != self._file or not 0 <= at <= len(self._data) - block.stored:
            self._data = file.fetch(block.offset, self._stops[block.file, block.offset])
            self._file, self._start, at = block.file, block.offset, 0
        out[:] = self._data[at : at + block.stored]  # NumPy copies without the GIL
