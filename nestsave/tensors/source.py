"""Where a writer gets a tensor's bytes from, and where a reader puts them, one run at a time."""

import collections
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from nestsave.tensors import dtypes, regions
from nestsave.tensors.dtypes import Array, DType, Shape

PIECE = 1 << 20
_CACHE_LINE = 64
_TILE = 512


class Deferred(ABC):
    """A tensor whose values are not in one host array: they are on a device, in shards, or in another file."""

    # What it loads as, if it is put into a state in a tensor's place.
    library = "numpy"
    variant = ""
    gpu: int | None = None  # the device that it is staged from
    # For a run of a longer stream: that stream, and where the run starts. `fill` may then read on into the next run.
    place: tuple[Hashable, int] | None = None

    def __init__(self, dtype: DType, shape: Shape) -> None:
        self.dtype = dtype
        self.shape = shape
        self.nbytes = math.prod(shape) * dtype.itemsize

    @abstractmethod
    def fill(self, start: int, out: Array) -> None:
        """Copy `len(out)` bytes of the C-order values, from byte `start`. Both fall between elements."""

    def put(self, start: int, data: Array) -> None:
        """The reverse of `fill`, for a tensor that can be written in place."""
        raise NotImplementedError

    def parts(self, start: int, out: Array) -> list[tuple[regions.Region, Array]]:
        """The regions that a call to `fill` asks for, each with the bytes of `out` that it goes to."""
        return _parts(self, start, out)


Source = Array | Deferred


class Tiled(Deferred):
    """A tensor that is made of rectangular tiles, and is never assembled."""

    @abstractmethod
    def tiles(self, region: regions.Region) -> Iterator[tuple[Source, regions.Region, regions.Region]]:
        """Each tile that has some of a region, and the shared elements as positions in it and in the region."""

    def fill(self, start: int, out: Array) -> None:
        opaque = dtypes.opaque(self.dtype.itemsize)
        for region, part in self.parts(start, out):
            target: Any = part.view(opaque).reshape(regions.extent(region))
            for tile, in_tile, in_region in self.tiles(region):
                # What a run of the whole tensor shares with a tile is a run of that tile.
                values = np.empty(regions.extent(in_tile), opaque)
                fill(tile, regions.bounds(tile.shape, in_tile)[0] * opaque.itemsize, dtypes.as_bytes(values))
                target[(*regions.slices(in_region), ...)] = values


def _parts(source: Source, start: int, out: Array) -> list[tuple[regions.Region, Array]]:
    width = source.dtype.itemsize
    runs = regions.cover(source.shape, start // width, (start + len(out)) // width)
    return [(region, out[run.start * width : run.stop * width]) for region, run in runs]


def fill(source: Source, start: int, out: Array) -> None:
    if isinstance(source, Deferred):
        source.fill(start, out)
    elif source.flags.c_contiguous:
        out[:] = np.frombuffer(source, np.uint8, len(out), start)
    else:
        values = source.view(dtypes.opaque(source.itemsize))
        for region, part in _parts(source, start, out):
            _copy(values[regions.slices(region)], part.view(values.dtype).reshape(regions.extent(region)))


def _copy(values: Array, out: Array) -> None:
    *outer, inner = map(abs, values.strides)
    if inner < _CACHE_LINE or inner <= min(outer, default=inner):
        out[...] = values
        return
    # Gathering each tile of a transposed tensor in its own order first is up to seven times as fast.
    for start in range(0, values.shape[-1], _TILE):
        out[..., start : start + _TILE] = values[..., start : start + _TILE].copy("K")


def fill_all(sources: list[Source], out: Array) -> None:
    """Copy whole tensors, one after another."""
    try:
        # Three times as fast as np.concatenate on tiny arrays. It refuses anything but contiguous host memory.
        out[:] = np.frombuffer(b"".join(sources), np.uint8)  # type: ignore[arg-type]
    except TypeError:
        at, streams = 0, collections.defaultdict(list)
        for source in sources:
            if isinstance(source, Deferred) and source.place and source.nbytes:
                streams[source.place[0]].append((source.place[1], at, source))
            else:
                fill(source, 0, out[at : at + source.nbytes])
            at += source.nbytes
        for runs in streams.values():
            _fill_runs(sorted(runs), out)


def _fill_runs(runs: list[tuple[int, int, Deferred]], out: Array) -> None:
    """Each has its start in their stream, and in `out`. Those that follow one another are read as one."""
    cuts = [at for at in range(1, len(runs)) if runs[at - 1][0] + runs[at - 1][2].nbytes != runs[at][0]]
    for low, high in itertools.pairwise([0, *cuts, len(runs)]):
        (start, _, first), (last_start, _, last) = runs[low], runs[high - 1]
        first.fill(0, data := np.empty(last_start + last.nbytes - start, np.uint8))
        target, found = out.data, data.data
        for offset, at, source in runs[low:high]:
            target[at : at + source.nbytes] = found[offset - start : offset - start + source.nbytes]


def stacked(tensors: list[Source]) -> Array:
    """The bytes of some tensors of one size, with a row for each."""
    out = np.empty((len(tensors), tensors[0].nbytes), np.uint8)
    fill_all(tensors, out.reshape(-1))
    return out


def pieces(tensor: Source, start: int = 0, stop: int | None = None, elements: int = 0) -> Iterator[Array]:
    """The bytes of a run of elements, in new vectors of about 1 MiB, or of so many `elements`."""
    width = tensor.dtype.itemsize
    step = elements or max(PIECE // max(width, 1), 1)
    stop = math.prod(tensor.shape) if stop is None else stop
    for at in range(start, stop if width else start, step):
        out = np.empty(min(step, stop - at) * width, np.uint8)
        fill(tensor, at * width, out)
        yield out


def whole(tensor: Source) -> Array:
    if not isinstance(tensor, Deferred):
        return tensor
    out = np.empty(tensor.shape, tensor.dtype)
    tensor.fill(0, dtypes.as_bytes(out))
    return out
