"""The file that HDF5 believes that it is writing."""

import collections
import functools
import io
from typing import Any

import numpy as np

_PAGE = 1024


class Sink(io.RawIOBase):
    """A sparse file in memory that keeps HDF5's own structures, and only notes where a chunk was put."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = collections.defaultdict(functools.partial(bytearray, _PAGE))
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
        if self.chunk is not None and self.chunk == (address(view), len(view)):
            self.chunk, self.chunk_offset = None, start
            return len(view)
        (page, at), rest = divmod(start, _PAGE), view
        while part := rest[: _PAGE - at]:
            self._pages[page][at : at + len(part)] = part
            page, at, rest = page + 1, 0, rest[len(part) :]
        return len(view)

    def readinto(self, out: Any) -> int:
        view = memoryview(out).cast("B")
        view[:] = self.contents(self._position, self._position + len(view))
        self._position += len(view)
        return len(view)

    def contents(self, start: int, stop: int) -> bytes:
        pages = (self._pages.get(page) or bytes(_PAGE) for page in range(start // _PAGE, -(-stop // _PAGE)))
        return b"".join(pages)[start % _PAGE : start % _PAGE + stop - start]


def address(data: Any) -> int:
    return np.frombuffer(data, np.uint8).ctypes.data
