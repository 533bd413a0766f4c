"""The index, and its validation. Code past this module trusts it.

The raw bytes of all blocks, in order, make one *stream*. Each tensor is a run of that stream, or is made of
the *pieces* in the rows after its own, which are runs.
"""

import bisect
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nestsave import limits
from nestsave.errors import NestsaveError
from nestsave.packing import pack, parsing, require, unpack
from nestsave.store import header
from nestsave.store.grids import Grid
from nestsave.tensors import dtypes, regions
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.regions import Region
from nestsave.text import listing, plain

RAW, ZSTD = 0, 1
SHUFFLED_WIDTHS = (2, 4, 8, 16)
_FEATURES = ("zstd", "data-files", "pieces")
_LARGEST = 1 << 62


class Form(NamedTuple):
    dtype: DType
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_impossibly_large(self) -> bool:
        """An empty tensor can be too: its other axes still count."""
        return math.prod(filter(None, self.shape)) * max(self.dtype.itemsize, 1) >= _LARGEST

    def check_limits(self) -> None:
        limits.check("a tensor's number of dimensions", len(self.shape), limits.DIMENSIONS)
        limits.check("the size of one element", self.dtype.itemsize, limits.BLOCK_BYTES)


class Block(NamedTuple):
    file: int  # 0 for this file, else a position in `Index.files`, from 1
    offset: int
    stored: int  # bytes in the file
    padded: int  # bytes after decoding
    length: int  # bytes that belong to the stream
    codec: int
    shuffle: int  # the element size, if the bytes were shuffled into planes; else 0
    checksum: bytes
    stored_checksum: bytes

    @property
    def verbatim(self) -> bool:
        return self.codec == RAW and self.stored == self.length


BLOCK = np.dtype(list(zip(Block._fields, ("<u4", "<u8", "<u4", "<u4", "<u4", "u1", "u1", "V16", "V16"))))


class DataFile(NamedTuple):
    name: str
    length: int
    digest: bytes


@dataclass(frozen=True)
class Index:
    forms: list[Form]
    tensor_forms: Array
    tensor_starts: Array
    blocks: Array
    files: list[DataFile]
    pieces: dict[int, list[int]] = field(default_factory=dict)  # for a tensor in pieces, how many lie along each axis

    def form(self, tensor: int) -> Form:
        return self.forms[self.tensor_forms[tensor]]

    def block(self, number: int) -> Block:
        return Block._make(self.blocks[number].item())

    @cached_property
    def tensor_sizes(self) -> Array:
        return np.array([form.nbytes for form in self.forms], np.int64)[self.tensor_forms]

    @cached_property
    def run_sizes(self) -> Array:
        """The bytes that each row has in the stream."""
        if not self.pieces:
            return self.tensor_sizes
        sizes = self.tensor_sizes.copy()
        sizes[list(self.pieces)] = 0
        return sizes

    @cached_property
    def grids(self) -> dict[int, Grid]:
        """For each tensor in pieces, unless they do not cover it."""
        known: dict[tuple[bytes, Shape], Grid | None] = {}
        grids = {}
        for tensor, counts in self.pieces.items():
            numbers = self.tensor_forms[tensor : tensor + 1 + math.prod(counts)]
            if (key := (numbers.tobytes(), tuple(counts))) not in known:
                whole, *pieces = map(self.forms.__getitem__, numbers.tolist())
                is_alike = all(piece.dtype == whole.dtype for piece in pieces)
                known[key] = Grid.of(whole.shape, counts, [piece.shape for piece in pieces]) if is_alike else None
            if (grid := known[key]) is not None:
                grids[tensor] = grid
        return grids

    def uncovered(self) -> set[int]:
        """The last check of an index, left to the layer that knows the paths of these tensors."""
        return self.pieces.keys() - self.grids.keys()

    def parts(self, tensor: int, region: Region) -> Iterator[tuple[int, Region, Region]]:
        """Each run that has some of a region: its row, and the shared elements as positions in it and in the region."""
        if not all(region):
            return
        if tensor not in self.pieces:
            yield tensor, region, regions.whole(regions.extent(region))
            return
        for position, box in self.grids[tensor].cells(region):
            if shared := regions.overlap(box, region):
                yield tensor + 1 + position, *shared

    def blocks_of(self, tensor: int) -> list[tuple[int, int, int, int]] | None:
        """Like `blocks_over` for a tensor's bytes, unless it has pieces that are not runs of those."""
        counts = self.pieces.get(tensor)
        if counts and math.prod(counts) > counts[0]:
            return None
        found, before = [], 0
        for row in range(tensor, tensor + 1 + (0 if counts is None else math.prod(counts))):
            start, size = int(self.tensor_starts[row]), int(self.run_sizes[row])
            found += [(block, low, high, before + at) for block, low, high, at in self.blocks_over(start, start + size)]
            before += size
        return found

    @cached_property
    def block_starts(self) -> Array:
        """Each block's place in the stream, then the stream's length."""
        starts = np.zeros(len(self.blocks) + 1, np.int64)
        self.blocks["length"].cumsum(dtype=np.int64, out=starts[1:])
        return starts

    def block_at(self, positions: Any) -> Any:
        return self.block_starts.searchsorted(positions, "right") - 1

    def blocks_over(self, start: int, stop: int) -> Iterator[tuple[int, int, int, int]]:
        """For each block in a run of the stream: its number, the part of it in the run, and that part's place."""
        edges = self._edges
        block, at = bisect.bisect_right(edges, start) - 1, start
        while at < stop:
            end = min(stop, edges[block + 1])
            yield block, at - edges[block], end - edges[block], at - start
            block, at = block + 1, end

    @cached_property
    def _edges(self) -> list[int]:
        return self.block_starts.tolist()

    def tensors_in(self, blocks: list[int]) -> list[int]:
        marked, starts, sizes = np.sort(blocks), self.tensor_starts, self.run_sizes
        first, last = self.block_at(starts), self.block_at(starts + sizes - 1)
        hit = (marked.searchsorted(last, "right") > marked.searchsorted(first)) & (sizes > 0)
        for tensor, counts in self.pieces.items():
            hit[tensor] = hit[tensor + 1 : tensor + 1 + math.prod(counts)].any()
        return np.flatnonzero(hit).tolist()

    def features(self) -> set[str]:
        used = (np.count_nonzero(self.blocks["codec"]), self.files, self.pieces)
        return set(itertools.compress(_FEATURES, used))

    def encode(self) -> bytes:
        table = pack(
            {
                "features": sorted(self.features()),
                "forms": [[dtypes.encode(dtype), shape] for dtype, shape in self.forms],
                "tensors": {
                    "form": self.tensor_forms.astype("<u4").tobytes(),
                    "start": self.tensor_starts.astype("<u8").tobytes(),
                },
                "blocks": {name: self.blocks[name].tobytes() for name in Block._fields},
                "files": self.files,
                "pieces": list(self.pieces.items()),
            }
        )
        limits.check("the size of /index", len(table), limits.TABLE_BYTES)
        return table


def gaps(taken: list[tuple[int, int]], file_length: int) -> Iterator[tuple[int, int]]:
    """The start and stop of each run of a file's rest, from the offsets and lengths of its tables and blocks."""
    at = header.SIZE
    for offset, length in sorted([*taken, (file_length, 0)]):
        if offset > at:
            yield at, offset
        at = offset + length


def decode(data: Any, file_length: int, tables: tuple[header.Table, ...]) -> Index:
    with parsing("/index"):
        table = unpack(data)
        require(type(table["features"]) is list, "its features are not an array")
        if unknown := [plain(name) for name in table["features"] if name not in _FEATURES]:
            raise NestsaveError(f"the file needs features that this release lacks ({listing(unknown)}); upgrade it")
        require(all(type(table[name]) is list for name in ("forms", "files", "pieces")), "an entry is not an array")
        blocks = np.empty(len(table["blocks"]["codec"]), BLOCK)
        for name in Block._fields:
            column = np.frombuffer(table["blocks"][name], BLOCK[name])
            require(len(column) == len(blocks), "the columns of the block table differ in length")
            blocks[name] = column
        index = Index(
            [_form(*form) for form in table["forms"]],
            np.frombuffer(table["tensors"]["form"], "<u4"),
            np.frombuffer(table["tensors"]["start"], "<i8"),
            blocks,
            [_data_file(*file) for file in table["files"]],
            _pieces(table["pieces"]),
        )
        require(index.features() <= set(table["features"]), "it uses a feature that it does not list")
        _check_blocks(index, file_length, tables)
        _check_pieces(index)
        _check_tensors(index)
    return index


def _form(encoded: Any, shape: list[int]) -> Form:
    form = Form(dtypes.decode(encoded), tuple(shape))
    form.check_limits()
    require(type(encoded) is str or "base" not in encoded, "a tensor's dtype is a subarray")
    require(type(shape) is list and all(type(n) is int and n >= 0 for n in shape), "a shape is not made of counts")
    require(not form.is_impossibly_large, "a shape is impossibly large")
    return form


def _data_file(name: str, length: int, digest: bytes) -> DataFile:
    is_plain = type(name) is str and re.fullmatch(r"[\w-][\w.-]{0,254}", name, re.ASCII)
    require(is_plain, f"the data file {name!r} is not a plain name in the same directory")
    require(type(length) is int and 0 < length < _LARGEST and type(digest) is bytes, "a data file is ill described")
    require(len(digest) == 16, "a data file's digest is no checksum")
    return DataFile(name, length, digest)


def _pieces(entries: list[Any]) -> dict[int, list[int]]:
    pieces = dict(entries)
    require(len(pieces) == len(entries), "a tensor has two sets of pieces")
    return pieces


def _check_pieces(index: Index) -> None:
    free = 0
    for tensor, counts in index.pieces.items():
        require(type(tensor) is int and tensor >= free, "the pieces of two tensors overlap, or are out of order")
        require(type(counts) is list and len(counts) <= limits.DIMENSIONS, "a grid is not a short list")
        require(all(type(count) is int and count > 0 for count in counts), "a grid is not made of counts")
        free = tensor + 1 + math.prod(counts)
    require(free <= len(index.tensor_forms), "a piece is past the end of the tensor table")


def _check_blocks(index: Index, file_length: int, tables: tuple[header.Table, ...]) -> None:
    file, offset, stored, padded, length, codec, shuffle = (
        index.blocks[name].astype(np.int64) for name in Block._fields[:7]
    )
    limits.check("a block's size", int(padded.max(initial=0)), limits.BLOCK_BYTES)
    require(len({data.name for data in index.files}) == len(index.files), "a data file is listed twice")
    _refuse(file > len(index.files), "a block is in a data file that is not listed")
    _refuse((length * stored == 0) | (length > padded) | (stored > padded), "a block's sizes contradict each other")
    _refuse((codec == RAW) & ((stored != padded) | (shuffle != 0)), "a raw block claims an encoding")
    if np.count_nonzero(codec):
        _refuse(codec > ZSTD, "a block has an unknown codec")
        limits.check("a block's expansion", int((-(-padded // stored)).max()), limits.EXPANSION)
        odd = ~np.isin(shuffle, (0, *SHUFFLED_WIDTHS)) | (padded % np.maximum(shuffle, 1) != 0)
        _refuse(odd, "a block has an impossible element size")
    ends = np.array([file_length, *(data.length for data in index.files)])[file]
    _refuse((offset < header.SIZE) | (offset > ends - stored), "a block lies outside its file")
    file, offset, stored = np.concatenate([[file, offset, stored], [[0] * len(tables), *list(zip(*tables))[:2]]], 1)
    order = np.lexsort((offset, file))
    file, offset, stored = file[order], offset[order], stored[order]
    _refuse((file[1:] == file[:-1]) & (offset[1:] < (offset + stored)[:-1]), "blocks or tables overlap")


def _refuse(rows: Array, problem: str) -> None:
    require(not np.count_nonzero(rows), problem)


def _check_tensors(index: Index) -> None:
    require(len(index.tensor_forms) == len(index.tensor_starts), "the columns of the tensor table differ in length")
    _refuse(index.tensor_forms >= len(index.forms), "a tensor has a form that is not listed")
    starts, sizes, edges = index.tensor_starts, index.run_sizes, index.block_starts
    _refuse((starts < 0) | (starts > edges[-1] - sizes), "a tensor is larger than its blocks")
    (order,) = sizes.nonzero()
    order = order[starts[order].argsort(kind="stable")]
    starts, stops = starts[order], (starts + sizes)[order]
    _refuse(starts[1:] < stops[:-1], "two tensors overlap")
    if len(order):
        cut = starts[1:].searchsorted(edges, "right")
        widths = np.array([form.dtype.itemsize for form in index.forms])[index.tensor_forms[order[cut]]]
        into = edges - starts[cut]
        _refuse((into > 0) & (edges < stops[cut]) & (into % widths != 0), "a block ends inside an element")
