"""The read pipeline: threads read, decode and verify blocks, straight into their destination where they can."""

import errno
import io
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Self

from xxhash import xxh3_128, xxh3_128_digest

from nestsave.errors import CorruptFileError, NestsaveError
from nestsave.progress import Meter
from nestsave.store import codec, files, header, identify, index, places, ranges
from nestsave.store.index import Block
from nestsave.store.local import Place
from nestsave.store.ranges import RemoteFile
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, thread_count
from nestsave.tensors.dtypes import Array
from nestsave.tensors.memory import Arena
from nestsave.text import plain

_LONGEST_JOB = 16 << 20
HELD_FILES = 32
# Where some bytes of a block go: into a vector, or to a function that must not keep them.
Target = Array | Callable[[Array], object]
File = io.FileIO | RemoteFile
Job = list[tuple[int, Block]]


@dataclass(slots=True)
class Request:
    """What is wanted of each block, as (start, stop, target) within it."""

    parts: dict[int, list[tuple[int, int, Target]]] = field(default_factory=dict)
    arena: Arena | None = None  # where the targets are, if they are new memory

    def add(self, block: int, start: int, stop: int, target: Target) -> None:
        self.parts.setdefault(block, []).append((start, stop, target))


class DamagedBlocksError(CorruptFileError):
    """Carries the numbers of tensors up to the layer that knows their paths."""

    def __init__(self, tensors: list[int]) -> None:
        super().__init__("a block is damaged")
        self.tensors = tensors


def directory_error(place: Place) -> OSError:
    names, advice = place.names() if place.is_local else [], "name a file inside it"
    if any(name.startswith("step-") for name in names):
        advice = "load its steps with nestsave.History"
    elif names and identify.safetensors_in(place):
        advice = f"for the safetensors in it, run `{identify.convert_command(place.name)}`"
    return IsADirectoryError(errno.EISDIR, f"Is a directory; {advice}", place.name)


def _open(place: Place, *, is_root: bool) -> tuple[File, header.Header]:
    if not place.is_local:
        remote = RemoteFile(place, ranges.FIRST_BYTES if is_root else identify.SNIFFED_BYTES)
        return remote, remote.header
    # Opening a pipe would wait for a writer.
    extra = getattr(os, "O_NONBLOCK", 0) | (0 if is_root else getattr(os, "O_NOFOLLOW", 0))
    file = io.FileIO(place.path, opener=lambda name, flags: os.open(name, flags | extra))
    try:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.ESPIPE, "Not a regular file; copy its contents to one first")
        head = bytes(files.read(file, 0, min(status.st_size, identify.SNIFFED_BYTES)))
        files.expect_long_reads(file)
        return file, header.decode(head, status.st_size, place.name)
    except BaseException:
        file.close()
        raise


def _decode(block: Block, stored: Array, out: Array, scratch: Scratch, verify: bool, strict: bool) -> bool:
    if strict and block.stored_checksum != (block.checksum if block.verbatim else xxh3_128_digest(stored.data)):
        return False
    if not block.verbatim and not codec.decode(block, stored, out, scratch):
        return False
    return not verify or xxh3_128_digest(out.data) == block.checksum


def _jobs(numbers: list[int], blocks: list[Block], threads: int) -> list[Job]:
    # Two threads that fault on one huge page both clear it, so long jobs, with few borders, halve a load's time.
    size = most = min(max(sum(block.length for block in blocks) // (2 * threads), JOB_BYTES), _LONGEST_JOB)
    jobs: list[Job] = []
    for number, block in zip(numbers, blocks):
        if size >= most:
            jobs.append([])
            size = 0
        jobs[-1].append((number, block))
        size += block.length
    return jobs


def _requests(numbers: list[int], blocks: list[Block], threads: int) -> list[Job]:
    longest = min(max(sum(block.stored for block in blocks) // threads, JOB_BYTES), ranges.REQUEST_BYTES)
    return [[(numbers[at], blocks[at]) for at in run.members] for run in ranges.block_runs(blocks, longest)]


class Reader:
    """One version of one file, with its tables checked. Threads may share it.

    Nothing holds an object at a URL still, so there every block is verified, whatever the caller asks.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.place = places.of(path)
        self._opening: dict[int, threading.Lock] = {}
        self._scratch = Scratch()
        for retries in (2, 1, 0):
            try:
                self._open_root()
                return
            except ranges.ReplacedError:
                if not retries:
                    raise

    def _open_root(self) -> None:
        place = self.place
        try:
            file, self.header = _open(place, is_root=True)
        except IsADirectoryError:
            raise directory_error(place) from None
        except OSError as error:
            error.filename = place.name
            raise
        self._files = {0: file}
        try:
            self.schema, self.nodes, table = self._tables(file)
            self.index = index.decode(table, self.header.length, self.header.tables)
            self._directory = place.resolved().parent() if self.index.files else place
            if place.is_local and len(self.index.files) <= HELD_FILES:
                # Held open, they outlast the removal of this root. One that fails is reported when it is needed.
                for number in range(1, len(self.index.files) + 1):
                    with suppress(NestsaveError, OSError):
                        self.file(number)
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        for file in self._files.values():
            file.close()

    def _tables(self, file: File) -> list[bytearray]:
        if isinstance(file, io.FileIO):
            found = [files.read(file, table.offset, table.length) for table in self.header.tables]
        else:
            found = file.tables()
        for name, table, data in zip(header.TABLES, self.header.tables, found):
            if xxh3_128_digest(data) != table.checksum:
                self._require_unchanged(0)
                raise CorruptFileError(f"/{name} is damaged (its checksum does not match)")
        return found

    def _require_unchanged(self, number: int) -> None:
        if isinstance(file := self._files[number], RemoteFile):
            file.require_unchanged()

    def file(self, number: int) -> File:
        """This file, or one of its data files."""
        if self._files[0].closed:
            raise ValueError("the file is closed")
        if number not in self._files:
            with self._opening.setdefault(number, threading.Lock()):
                if number not in self._files:
                    self._files[number] = self._open_data_file(self.index.files[number - 1])
        return self._files[number]

    def _open_data_file(self, data: index.DataFile) -> File:
        name = plain(data.name)
        try:
            file, found = _open(self._directory.join(data.name), is_root=False)
        except FileNotFoundError:
            self._require_unchanged(0)
            raise CorruptFileError(f"its data file {name} is missing; the two must be in one directory") from None
        except CorruptFileError as error:
            raise CorruptFileError(f"in its data file {name}, {error}") from None
        except OSError as error:
            if error.errno == errno.ELOOP:
                raise CorruptFileError(f"its data file {name} is a symbolic link, which could lead anywhere") from None
            raise
        if (found.length, found.digest) != (data.length, data.digest):
            file.close()
            raise CorruptFileError(f"its data file {name} comes from another save")
        return file

    def want(self, request: Request, start: int, out: Array) -> None:
        """Add to a request the run of the stream that begins at `start` and fills `out`."""
        for block, low, high, at in self.index.blocks_over(start, start + len(out)):
            request.add(block, low, high, out[at : at + high - low])

    def read(self, request: Request, *, verify: bool, threads: int | None, meter: Meter) -> None:
        def work(number: int, block: Block, scratch: Scratch) -> bool:
            parts = request.parts[number]
            start, stop, target = parts[0]
            if len(parts) == 1 and stop - start == block.length and not callable(target):
                if request.arena is not None:
                    request.arena.populate(target)
                return self._read_block(block, target, scratch, verify)
            raw = scratch.take("raw", block.length)
            if not self._read_block(block, raw, scratch, verify):
                return False
            for start, stop, target in parts:
                if callable(target):
                    target(raw[start:stop])
                else:
                    target[:] = raw[start:stop]
            return True

        self.each_block(request.parts, work, threads, meter)

    def read_run(self, start: int, out: Array) -> None:
        """Fill `out` from the stream, on this thread. A block that is used in part is kept for the next call."""
        kept = vars(self._scratch)
        parts = list(self.index.blocks_over(start, start + len(out)))
        self._read_ahead((self.index.block(number) for number, *_ in parts), self._scratch)
        for number, low, high, at in parts:
            block, part = self.index.block(number), out[at : at + high - low]
            whole = part if len(part) == block.length else self._scratch.take("kept", block.length)
            stale = whole is part or kept.pop("number", None) != number
            if stale and not self._read_block(block, whole, self._scratch, verify=True):
                raise DamagedBlocksError(self.index.tensors_in([number]))
            if whole is not part:
                part[:], kept["number"] = whole[low:high], number

    def each_block(
        self, numbers: Iterable[int], work: Callable[[int, Block, Scratch], bool], threads: int | None, meter: Meter
    ) -> None:
        """Run `work` on these blocks in parallel, then raise if it found any of them damaged."""
        ordered, threads = sorted(numbers), self._thread_count(threads)
        blocks = list(map(Block._make, self.index.blocks[ordered].tolist()))
        jobs = (_jobs if self.place.is_local else _requests)(ordered, blocks, threads)
        scratch, damaged = Scratch(), list[int]()

        def run(_: int, job: Job) -> None:
            self._read_ahead((block for _, block in job), scratch)
            damaged.extend([number for number, block in job if not work(number, block, scratch)])
            meter.advance(sum(block.length for _, block in job))

        meter.expect(sum(block.length for block in blocks))
        Crew(jobs, threads).run(run)
        if damaged:
            raise DamagedBlocksError(self.index.tensors_in(damaged))

    def _thread_count(self, threads: int | None) -> int:
        return thread_count(threads, least=2 if self.place.is_local else ranges.REQUESTS)

    def _read_ahead(self, blocks: Iterable[Block], scratch: Scratch) -> None:
        """Name the blocks that this thread reads next, so that requests for them can be merged."""
        if not self.place.is_local:
            vars(scratch)["window"] = ranges.Window(list(blocks))

    def _read_block(self, block: Block, out: Array, scratch: Scratch, verify: bool, strict: bool = False) -> bool:
        stored = out if block.verbatim else scratch.take("stored", block.stored)
        if isinstance(file := self.file(block.file), io.FileIO):
            files.read_into(file, block.offset, stored)
            return _decode(block, stored, out, scratch, verify, strict)
        try:
            vars(scratch)["window"].read_into(file, block, stored)
        except FileNotFoundError:
            self._require_unchanged(0)  # a save removes the data files of the root that it replaces
            raise
        if not (is_sound := _decode(block, stored, out, scratch, True, strict)):
            file.require_unchanged()
        return is_sound

    def is_sound(self, block: Block, scratch: Scratch) -> bool:
        """Whether each stored byte of a block is right, even one that decoding ignores. For `each_block`."""
        return self._read_block(block, scratch.take("raw", block.length), scratch, verify=True, strict=True)

    def verify(self, threads: int | None, meter: Meter) -> None:
        numbers = range(len(self.index.blocks))
        self.each_block(numbers, lambda _, block, scratch: self.is_sound(block, scratch), threads, meter)
        self._verify_structure(threads)
        for number, data in enumerate(self.index.files, 1):
            self.file(number)  # no block may have led to it
            try:
                with Reader(self._directory.join(data.name)) as own:
                    own._verify_structure(threads)
            except CorruptFileError as error:
                raise CorruptFileError(f"in its data file {plain(data.name)}, {error}") from None

    def _verify_structure(self, threads: int | None) -> None:
        rest = xxh3_128()
        for data in self._outside_blocks(threads):
            rest.update(data)
        if rest.digest() != self.header.rest_checksum:
            self._require_unchanged(0)
            raise CorruptFileError("the HDF5 structure is damaged; nestsave can still load every value, h5py may not")

    def _outside_blocks(self, threads: int | None) -> Iterator[bytearray | memoryview]:
        own = self.index.blocks[self.index.blocks["file"] == 0][["offset", "stored"]].tolist()
        gaps = index.gaps(own + [table[:2] for table in self.header.tables], self.header.length)
        spans = ((at, min(at + JOB_BYTES, stop)) for start, stop in gaps for at in range(start, stop, JOB_BYTES))
        if isinstance(file := self._files[0], RemoteFile):
            return file.pieces(spans, self._thread_count(threads))
        return (files.read(file, start, stop - start) for start, stop in spans)
