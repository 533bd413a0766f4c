"""Read whole tensors, or regions of one, as host arrays."""

import errno
import functools
import itertools
import math
import mmap
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from nestsave.progress import Meter
from nestsave.store.index import Block, Form
from nestsave.store.reader import Reader, Request
from nestsave.store.workers import Scratch
from nestsave.tensors import dtypes, memory, regions
from nestsave.tensors.dtypes import Array
from nestsave.tensors.regions import Region
from nestsave.tensors.source import Deferred, Source, Tiled

_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000 if sys.platform == "linux" else 0)
_SLAB_BYTES = 32 << 20


class _Run(NamedTuple):
    """One tensor, or several of one form that are neighbours in one block."""

    form: Form
    length: int
    start: int
    nbytes: int


def read_tensors(
    reader: Reader, tensors: Array, *, mapped: bool, verify: bool, threads: int | None, meter: Meter
) -> list[Array]:
    """An array for each tensor number. A number that is listed twice gives the same array."""
    index = reader.index
    wanted = np.zeros(len(index.tensor_forms), bool)
    wanted[tensors] = True
    pieced = [tensor for tensor in index.pieces if wanted[tensor]]
    wanted[pieced] = False
    order = np.flatnonzero(wanted)
    order = order[np.argsort(index.tensor_starts[order], kind="stable")]
    runs = _runs(reader, order)

    mapping = _Mapping(reader)
    vectors = [mapping.view(run) if mapped else None for run in runs]
    unmapped = [number for number, vector in enumerate(vectors) if vector is None]
    arena = memory.Arena([runs[number].nbytes for number in unmapped] + index.tensor_sizes[pieced].tolist())
    request = Request(arena=arena)
    for number, vector in zip(unmapped, arena.vectors):
        vectors[number] = vector
        reader.want(request, runs[number].start, vector)
    assembled = []
    for tensor, vector in zip(pieced, arena.vectors[len(unmapped) :]):
        dtype, shape = index.form(tensor)
        assembled.append(np.ndarray(shape, dtype, vector))
        want_region(reader, request, tensor, regions.whole(shape), assembled[-1])
    if verify and mapping.blocks:
        reader.each_block(mapping.blocks, mapping.is_sound, threads, meter)
    reader.read(request, verify=verify, threads=threads, meter=meter)

    arrays = list(itertools.chain.from_iterable(map(_split, runs, vectors)))
    if pieced:
        arrays, order = arrays + assembled, np.concatenate([order, pieced])
    return list(map(arrays.__getitem__, _inverse(order, len(wanted))[tensors].tolist()))


def _inverse(order: Array, count: int) -> Array:
    positions = np.zeros(count, np.int64)
    positions[order] = np.arange(len(order))
    return positions


def _runs(reader: Reader, order: Array) -> list[_Run]:
    index = reader.index
    forms, starts, sizes = index.tensor_forms[order], index.tensor_starts[order], index.tensor_sizes[order]
    stops = starts + sizes
    first = np.ones(len(order), bool)
    first[1:] = (
        (forms[1:] != forms[:-1])
        | (starts[1:] != stops[:-1])
        | (index.block_at(stops[1:] - 1) != index.block_at(starts[:-1]))
    )
    heads = np.flatnonzero(first)
    lengths = np.diff(heads, append=len(order))
    columns = (column.tolist() for column in (lengths, starts[heads], lengths * sizes[heads]))
    return list(map(_Run, map(index.forms.__getitem__, forms[heads].tolist()), *columns))


def _split(run: _Run, vector: Array | None) -> list[Array]:
    dtype, shape = run.form
    if not run.nbytes:
        return [np.ndarray(shape, dtype) for _ in range(run.length)]
    if run.length > 1 and 0 < len(shape) < 32:
        return list(np.ndarray((run.length, *shape), dtype, vector))
    return [np.ndarray(shape, dtype, vector, at) for at in range(0, run.nbytes, run.nbytes // run.length)]


class _Mapping:
    """Copy-on-write views of a reader's files."""

    def __init__(self, reader: Reader) -> None:
        self._reader = reader
        self._files: dict[int, Array | None] = {}
        self.blocks: set[int] = set()

    def view(self, run: _Run) -> Array | None:
        """The bytes of a run, if it lies in a file as it is, and where a processor can use its elements."""
        index = self._reader.index
        parts = list(index.blocks_over(run.start, run.start + run.nbytes))
        blocks = [index.block(number) for number, *_ in parts]
        places = {(block.file, block.offset + low - at) for block, (_, low, _, at) in zip(blocks, parts)}
        if len(places) != 1 or not all(block.verbatim for block in blocks):
            return None
        ((file, offset),) = places
        if offset % math.gcd(run.form.dtype.itemsize, 16) or (contents := self._contents(file)) is None:
            return None
        self.blocks.update(number for number, *_ in parts)
        return contents[offset : offset + run.nbytes]

    def is_sound(self, _: int, block: Block, __: Scratch) -> bool:
        contents = self._files[block.file]
        assert contents is not None
        return xxh3_128_digest(contents[block.offset : block.offset + block.length].data) == block.checksum

    def _contents(self, file: int) -> Array | None:
        if file not in self._files:
            try:
                descriptor = self._reader.file(file).fileno()
                if sys.platform == "win32":
                    mapping = mmap.mmap(descriptor, 0, access=mmap.ACCESS_COPY)
                else:
                    # Without NORESERVE, Linux refuses a private mapping that is larger than memory.
                    mapping = mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
                self._files[file] = np.frombuffer(mapping, np.uint8)
            except OSError as error:
                if error.errno not in (errno.ENODEV, errno.ENOSYS, errno.ENOTSUP):
                    raise
                self._files[file] = None
        return self._files[file]


def want_tensors(reader: Reader, request: Request, tensors: Array, outs: list[Array]) -> None:
    """Like `want_region` for the whole of each tensor. Neighbours in a block are copied out of it together."""
    index = reader.index
    is_run = index.run_sizes[tensors] > 0
    order, alone, done = np.flatnonzero(is_run), np.flatnonzero(~is_run).tolist(), 0
    order = order[np.argsort(index.tensor_starts[tensors[order]], kind="stable")]
    for run in _runs(reader, tensors[order]):
        members, done = order[done : done + run.length].tolist(), done + run.length
        if run.length == 1:
            alone += members
            continue
        ((block, low, high, _),) = index.blocks_over(run.start, run.start + run.nbytes)
        request.add(block, low, high, functools.partial(_deal, run, list(map(outs.__getitem__, members))))
    for at in alone:
        want_region(reader, request, int(tensors[at]), regions.whole(outs[at].shape), outs[at])


def _deal(run: _Run, outs: list[Array], data: Array) -> None:
    dtype, shape = run.form
    if dtype.isbuiltin != 1:
        dtype = dtypes.opaque(dtype.itemsize)
        outs = [out.view(dtype) for out in outs]
    for out, values in zip(outs, _split(run._replace(form=Form(dtype, shape)), data)):
        out[...] = values


def want_region(reader: Reader, request: Request, tensor: int, region: Region, out: Array) -> None:
    """Add to a request the blocks that a region of a tensor touches. `out` has its extent, and any strides."""
    if not out.nbytes:
        return
    if tensor in reader.index.pieces:
        for row, in_piece, in_out in reader.index.parts(tensor, region):
            part: Any = (*regions.slices(in_out), ...)
            _want_of_run(reader, request, row, in_piece, out[part])
    else:
        _want_of_run(reader, request, tensor, region, out)


def _want_of_run(reader: Reader, request: Request, row: int, region: Region, out: Array) -> None:
    dtype, shape = reader.index.form(row)
    width, start = dtype.itemsize, int(reader.index.tensor_starts[row])
    first, last = regions.bounds(shape, region)
    if last - first == out.size and out.flags.c_contiguous:
        reader.want(request, start + first * width, dtypes.as_bytes(out))
        return
    values: Any = out.view(dtypes.opaque(width))
    for block, low, high, at in reader.index.blocks_over(start + first * width, start + last * width):
        element = first + at // width
        for box, run in regions.cover(shape, element, element + (high - low) // width):
            if shared := regions.overlap(box, region):
                target = values[(*regions.slices(shared[1]), ...)]
                copy = functools.partial(_copy, regions.extent(box), regions.slices(shared[0]), target)
                request.add(block, low + run.start * width, low + run.stop * width, copy)


def want_box(reader: Reader, request: Request, tensor: int, box: Region, out: Source) -> bool:
    """Like `want_region`, for any memory. One that only takes runs may need `put_box` instead: then this is False."""
    if not isinstance(out, Deferred):
        want_region(reader, request, tensor, box, out)
        return True
    index, width, runs = reader.index, out.dtype.itemsize, []
    for row, in_row, in_out in index.parts(tensor, box):
        origin, place = regions.run_start(index.form(row).shape, in_row), regions.run_start(out.shape, in_out)
        if origin is None or place is None:
            return False
        start = int(index.tensor_starts[row]) + origin * width
        runs.append((start, start + math.prod(regions.extent(in_out)) * width, place * width))
    for start, stop, place in runs:
        for block, low, high, at in index.blocks_over(start, stop):
            request.add(block, low, high, functools.partial(out.put, place + at))
    return True


def put_box(reader: Reader, tensor: int, box: Region, out: Deferred, *, threads: int | None, meter: Meter) -> None:
    """Assemble a box on the host, a slab at a time."""
    meter.expect(out.nbytes)
    for first, region in regions.split(out.shape, max(1, _SLAB_BYTES // out.dtype.itemsize)):
        slab = read_region(reader, tensor, regions.within(box, region), threads=threads)
        out.put(first * out.dtype.itemsize, dtypes.as_bytes(slab))
        meter.advance(slab.nbytes)


def stored(reader: Reader, tensor: int) -> Deferred:
    """A tensor of an open file, as a source for another."""
    return _StoredPieces(reader, tensor) if tensor in reader.index.pieces else Stored(reader, tensor)


class Stored(Deferred):
    """A tensor that is one run of the stream."""

    def __init__(self, reader: Reader, tensor: int) -> None:
        super().__init__(*reader.index.form(tensor))
        self._reader, self._start = reader, reader.index.tensor_starts.item(tensor)
        self.place = reader, self._start

    def fill(self, start: int, out: Array) -> None:
        self._reader.read_run(self._start + start, out)


class _StoredPieces(Tiled):
    def __init__(self, reader: Reader, tensor: int) -> None:
        super().__init__(*reader.index.form(tensor))
        self._reader, self._tensor = reader, tensor

    def tiles(self, region: Region) -> Iterator[tuple[Source, Region, Region]]:
        for row, in_piece, in_region in self._reader.index.parts(self._tensor, region):
            yield Stored(self._reader, row), in_piece, in_region


def _copy(extent: dtypes.Shape, part: tuple[slice, ...], target: Array, data: Array) -> None:
    target[...] = data.view(target.dtype).reshape(extent)[part]


def read_region(reader: Reader, tensor: int, region: Region, *, threads: int | None = None) -> Array:
    dtype, extent = dtypes.real(reader.index.form(tensor).dtype), regions.extent(region)
    nbytes = math.prod(extent) * dtype.itemsize
    arena = memory.Arena([nbytes])
    out, request = np.ndarray(extent, dtype, arena.vectors[0]), Request(arena=arena)
    want_region(reader, request, tensor, region, out)
    reader.read(request, verify=True, threads=threads, meter=Meter())
    return out
