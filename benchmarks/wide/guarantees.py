"""Give a peer what nestsave does by default, as cheaply as it can be done.

The checksum is xxh3-128 of the file's pages, on other threads, while the peer waits for the disk or decodes.
Keeping the digest is taken to be free.
"""

import mmap
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

from benchmarks.harness import THREADS, files, fsync, sync

_PIECE = 8 << 20
_POOL = ThreadPoolExecutor(THREADS)


def _digest(file: Path, offset: int, length: int) -> bytes:
    with (
        open(file, "rb", buffering=0) as opened,
        mmap.mmap(opened.fileno(), length, prot=mmap.PROT_READ, offset=offset) as pages,
    ):
        return xxhash.xxh3_128_digest(pages)


def checksum(path: Path, meanwhile: Callable[[], object] = lambda: None) -> str:
    sizes = {file: file.stat().st_size for file in sorted(files(path))}
    pieces = [(file, at, min(_PIECE, size - at)) for file, size in sizes.items() for at in range(0, size, _PIECE)]
    # Under a megabyte, waking a thread costs more than hashing.
    digests = (_POOL.map if sum(sizes.values()) > 1 << 20 else map)(lambda piece: _digest(*piece), pieces)
    meanwhile()
    return xxhash.xxh3_128_hexdigest(b"".join(digests))


def synced(path: Path, write: Callable[[Path], object]) -> None:
    write(path)
    sync(path)


def committed(path: Path, write: Callable[[Path], object], *, has_checksum: bool = False) -> None:
    """Write to a temporary name, checksum, sync, rename, and sync the directory."""
    temporary = path.with_name(f"{path.name}.partial")
    write(temporary)
    if has_checksum:
        fsync(*files(temporary))
    else:
        checksum(temporary, lambda: fsync(*files(temporary)))
    temporary.rename(path)
    fsync(path.parent)


def verified(path: Path, digest: str, read: Callable[[], Any]) -> Any:
    result = []
    if checksum(path, lambda: result.append(read())) != digest:
        raise ValueError(f"{path} is damaged")
    return result.pop()
