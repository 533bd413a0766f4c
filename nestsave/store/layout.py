"""Have h5py lay the file out in memory. It says where each block goes, and never touches the disk."""

import functools
import math
from collections.abc import Sequence
from contextlib import closing
from typing import Any, NamedTuple

import numpy as np
from h5py import h5d, h5f, h5fd, h5g, h5p, h5s, h5t, h5z
from xxhash import xxh3_128

from nestsave.store import header
from nestsave.store.codec import Encoded
from nestsave.store.index import RAW, SHUFFLED_WIDTHS, gaps
from nestsave.store.names import Names
from nestsave.store.plan import HDF5_DIMENSIONS
from nestsave.store.sink import Sink, address
from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import DType, Shape

ALIGNMENT = 64
_ZSTD_FILTER = 32015


class Entry(NamedTuple):
    """All that HDF5 needs to know of a dataset."""

    dtype: DType
    shape: Shape
    chunk: Shape | None
    tensor: int | None  # None for a pool
    paths: tuple[str, ...]


class Structure(NamedTuple):
    """What surrounds the blocks of a file."""

    tables: list[int]  # their offsets
    length: int
    rest: dict[int, bytes]  # each run of it that is not all zeros, by where it ends
    rest_checksum: bytes


@functools.lru_cache(maxsize=256)
def hdf5_type(dtype: DType) -> Any:
    if dtypes.label(dtype) == "bfloat16":
        custom = h5t.IEEE_F32LE.copy()
        custom.set_fields(15, 7, 8, 0, 7)
        custom.set_precision(16)
        custom.set_size(2)
        return custom
    if dtype.itemsize and dtype.kind in "biufcS":
        return h5t.py_create(dtype, logical=True)
    return h5t.py_create(dtypes.opaque(max(dtype.itemsize, 1)), logical=True)


@functools.cache
def _file_and_link_properties() -> tuple[Any, Any]:
    creation, links = h5p.create(h5p.FILE_CREATE), h5p.create(h5p.LINK_CREATE)
    creation.set_userblock(header.SIZE)
    creation.set_obj_track_times(False)
    links.set_create_intermediate_group(True)
    return creation, links


@functools.lru_cache(maxsize=256)
def dataset_properties(chunk: Shape | None, shuffled: bool) -> Any:
    properties = h5p.create(h5p.DATASET_CREATE)
    properties.set_obj_track_times(False)
    properties.set_fill_time(h5d.FILL_TIME_NEVER)
    if chunk is None:
        properties.set_alloc_time(h5d.ALLOC_TIME_EARLY)
        return properties
    properties.set_chunk(chunk)
    if shuffled:
        properties.set_shuffle()
    properties.set_filter(_ZSTD_FILTER, h5z.FLAG_OPTIONAL, (1,))
    return properties


class Layout:
    """Lays a file out as its blocks arrive, in order, from one thread at a time. Equal calls give equal bytes."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self._entries, self._names, self._sink = entries, Names(), Sink()
        creation, self._links = _file_and_link_properties()
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5fd.fileobj_driver, self._sink)
        access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_V18)
        access.set_alignment(1, ALIGNMENT)
        access.set_fclose_degree(h5f.CLOSE_STRONG)
        try:
            self._file = h5f.create(b"nestsave %d" % id(self), h5f.ACC_TRUNC, fcpl=creation, fapl=access)
        finally:
            access.close()  # h5py crashes at exit if this still refers to the sink
        self._space = functools.cache(h5s.create_simple)
        self._current: Any = None
        self._taken: list[tuple[int, int]] = []  # the offset and length of each run of data
        self.offsets: list[int] = []  # of each dataset so far, if it is contiguous

    def offset(self, dataset: int) -> int:
        """Where a contiguous dataset starts."""
        self._create(dataset + 1)
        return self.offsets[dataset]

    def place_chunk(self, dataset: int, start: int, encoded: Encoded) -> int:
        """The offset of a chunk that begins at byte `start` of its dataset."""
        self._create(dataset + 1)
        dtype, shape, *_ = self._entries[dataset]
        skipped = [encoded.codec == RAW]
        if dtype.itemsize in SHUFFLED_WIDTHS:
            skipped.insert(0, not encoded.shuffle)
        element, origin = start // dtype.itemsize, list[int]()
        for length in reversed(shape):
            element, position = divmod(element, length)
            origin.insert(0, position)
        self._sink.chunk = (address(encoded.data), len(encoded.data))
        self._current.write_direct_chunk(origin, encoded.data, sum(skip << bit for bit, skip in enumerate(skipped)))
        if self._sink.chunk is not None:
            raise RuntimeError("this version of HDF5 does not write a chunk directly")
        self._taken.append((self._sink.chunk_offset, len(encoded.data)))
        return self._sink.chunk_offset

    def finish(self, table_sizes: Sequence[int]) -> Structure:
        self._create(len(self._entries))
        byte = np.dtype(np.uint8)
        tables = [self._add([name.encode()], byte, (size,), None) for name, size in zip(header.TABLES, table_sizes)]
        self.close()
        rest, checksum = {}, xxh3_128()
        for start, stop in gaps(self._taken, self._sink.length):
            checksum.update(data := self._sink.contents(start, stop))
            if any(data):
                rest[stop] = data
        return Structure(tables, self._sink.length, rest, checksum.digest())

    def close(self) -> None:
        if self._file.valid:
            if self._current is not None:
                self._current.close()
            self._file.close()

    def _create(self, count: int) -> None:
        for dtype, shape, chunk, tensor, paths in self._entries[len(self.offsets) : count]:
            names = self._names.of_pool(dtype) if tensor is None else self._names.of_tensor(tensor, paths)
            self.offsets.append(self._add(names, dtype, shape, chunk))

    def _add(self, names: list[bytes], dtype: DType, shape: Shape, chunk: Shape | None) -> int:
        if not dtype.itemsize:
            shape = (0,)
        elif len(shape) > HDF5_DIMENSIONS:
            shape = (math.prod(shape),)
        properties = dataset_properties(chunk, dtype.itemsize in SHUFFLED_WIDTHS)
        self._current = h5d.create(
            self._file, names[0], hdf5_type(dtype), self._space(shape), dcpl=properties, lcpl=self._links
        )
        for name in names[1:]:
            root = h5g.open(self._file, b"/")
            root.links.create_hard(name, root, names[0], lcpl=self._links)
        if chunk is not None or 0 in shape:
            return 0
        self._taken.append((offset := self._current.get_offset(), math.prod(shape) * dtype.itemsize))
        return offset


@functools.lru_cache(maxsize=4)
def whole(entries: tuple[Entry, ...], table_sizes: tuple[int, ...]) -> tuple[list[int], Structure]:
    """The offsets of datasets that are all contiguous, and the structure around them. The caller changes neither.

    These depend on no value of a tensor, so the checkpoints of a run can share them. Making them takes 50 to 100 µs a
    dataset, which is as long as a disk takes for 100 kB.
    """
    with closing(Layout(entries)) as layout:
        return layout.offsets, layout.finish(table_sizes)
