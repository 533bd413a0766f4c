"""Have h5py lay the file out in memory. It says where each block goes, and never touches the disk."""

import functools
import io
import math
from typing import Any

import numpy as np
from h5py import h5d, h5f, h5fd, h5g, h5p, h5s, h5t, h5z

from nestsave.store import header
from nestsave.store.codec import Encoded
from nestsave.store.index import RAW, SHUFFLED_WIDTHS
from nestsave.store.plan import HDF5_DIMENSIONS, Dataset, PlannedBlock
from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import DType, Shape

ALIGNMENT = 64
_ZSTD_FILTER = 32015
_PAGE = 4096


class Sink(io.RawIOBase):
    """A sparse file in memory that keeps HDF5's own structures, and only notes where a chunk was put."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self._position = self.length = 0
        self.chunk: tuple[int, int] | None = None  # the address and length of the bytes to leave out
        self.chunk_offset = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (self.length if whence == io.SEEK_END else 0)
        return self._position

    def tell(self) -> int:
        return self._position

    def truncate(self, size: int | None = None) -> int:
        self.length = size or 0
        return self.length

    def write(self, data: Any) -> int:
        view, start = memoryview(data).cast("B"), self._position
        self._position += len(view)
        self.length = max(self.length, self._position)
        if self.chunk is not None and self.chunk == (_address(view), len(view)):
            self.chunk, self.chunk_offset = None, start
            return len(view)
        for page in range(start // _PAGE, -(-self._position // _PAGE)):
            low, high = max(start, page * _PAGE), min(self._position, (page + 1) * _PAGE)
            if page not in self._pages:
                self._pages[page] = bytearray(_PAGE)
            self._pages[page][low % _PAGE : low % _PAGE + high - low] = view[low - start : high - start]
        return len(view)

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")
        view[:] = self.contents(self._position, self._position + len(view))
        self._position += len(view)
        return len(view)

    def contents(self, start: int, stop: int) -> bytes:
        pages = (self._pages.get(page) or bytes(_PAGE) for page in range(start // _PAGE, -(-stop // _PAGE)))
        return b"".join(pages)[start % _PAGE : start % _PAGE + stop - start]


def _address(data: Any) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data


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
    """One thread at a time may use it. The same calls in the same order give the same bytes."""

    def __init__(self, datasets: list[Dataset]) -> None:
        self.sink = Sink()
        creation, self._links = _file_and_link_properties()
        access = h5p.create(h5p.FILE_ACCESS)
        access.set_fileobj_driver(h5fd.fileobj_driver, self.sink)
        access.set_libver_bounds(h5f.LIBVER_EARLIEST, h5f.LIBVER_V18)
        access.set_alignment(1, ALIGNMENT)
        # HDF5's structures are written last. Kept together, they take a few writes instead of one for each dataset.
        expected = sum(400 if dataset.chunk is None else 3000 + 100 * len(dataset.blocks) for dataset in datasets)
        access.set_meta_block_size(min(max(expected // 4, 2048), 1 << 20))
        access.set_fclose_degree(h5f.CLOSE_STRONG)
        try:
            self._file = h5f.create(b"nestsave %d" % id(self), h5f.ACC_TRUNC, fcpl=creation, fapl=access)
        finally:
            access.close()  # h5py crashes at exit if this still refers to the sink
        self._space = functools.cache(h5s.create_simple)
        self._current: Any = None
        self._offset = 0

    def add(self, dataset: Dataset, names: list[bytes]) -> None:
        """Create the dataset that the next blocks belong to."""
        self._dataset, properties = (
            dataset,
            dataset_properties(dataset.chunk, dataset.dtype.itemsize in SHUFFLED_WIDTHS),
        )
        shape = dataset.shape
        if not dataset.dtype.itemsize:
            shape = (0,)
        elif len(shape) > HDF5_DIMENSIONS:
            shape = (math.prod(shape),)
        self._current = h5d.create(
            self._file, names[0], hdf5_type(dataset.dtype), self._space(shape), dcpl=properties, lcpl=self._links
        )
        if dataset.chunk is None and dataset.blocks:
            self._offset = self._current.get_offset()
        for name in names[1:]:
            root = h5g.open(self._file, b"/")
            root.links.create_hard(name, root, names[0], lcpl=self._links)

    def place(self, block: PlannedBlock) -> int:
        """The offset in the file of a block of the newest dataset."""
        return self._offset + block.start

    def place_chunk(self, block: PlannedBlock, encoded: Encoded) -> int:
        dataset = self._dataset
        skipped = [encoded.codec == RAW]
        if dataset.dtype.itemsize in SHUFFLED_WIDTHS:
            skipped.insert(0, not encoded.shuffle)
        element, origin = block.start // dataset.dtype.itemsize, list[int]()
        for length in reversed(dataset.shape):
            element, position = divmod(element, length)
            origin.insert(0, position)
        self.sink.chunk = (_address(encoded.data), len(encoded.data))
        self._current.write_direct_chunk(origin, encoded.data, sum(skip << bit for bit, skip in enumerate(skipped)))
        if self.sink.chunk is not None:
            raise RuntimeError("this version of HDF5 does not write a chunk directly")
        return self.sink.chunk_offset

    def add_table(self, name: str, length: int) -> int:
        byte = hdf5_type(np.dtype(np.uint8))
        return h5d.create(
            self._file, name.encode(), byte, self._space((length,)), dcpl=dataset_properties(None, False)
        ).get_offset()

    def close(self) -> None:
        if self._file.valid:
            if self._current is not None:
                self._current.close()
            self._file.close()
