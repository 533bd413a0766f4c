"""Load a tree, and verify a file."""

import os
from typing import Any

from nestsave.checkpoint import Checkpoint
from nestsave.destinations import check_library, fetch
from nestsave.progress import Progress, metered
from nestsave.store.workers import thread_count
from nestsave.tensors import libraries
from nestsave.tree.build import build
from nestsave.tree.paths import Path
from nestsave.tree.select import Patterns


def load(
    path: str | os.PathLike[str],
    *,
    at: Path | None = None,
    select: Patterns | None = None,
    to: str | None = None,
    device: Any = None,
    mmap: bool = False,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress = None,
) -> Any:
    """Read the tree that was saved at `path`.

    Args:
        at: The path of the subtree to load.
        select: Patterns for the paths to keep, from `at`. Others are dropped from mappings, and are None elsewhere.
        to: The library for all tensors. By default each returns in the library that it was saved from.
        device: Where the tensors go, such as `"cuda:1"`. By default torch tensors load on the CPU.
        mmap: Return copy-on-write views of the file for uncompressed tensors.
        verify: Check the checksum of each block that is read.
        threads: How many threads move bytes.
        progress: False for no bar on a terminal, or a function of bytes done and bytes in all.
    """
    check_library(to)
    thread_count(threads)
    with Checkpoint(path) as checkpoint, checkpoint.explaining(), metered(progress, "Loading") as meter:
        tree = checkpoint.part(at, select)
        tensors = fetch(checkpoint, tree, to=to, device=device, mmap=mmap, verify=verify, threads=threads, meter=meter)
        return build(tree, tensors, libraries.NAMES if to is None else (to,))


def verify(path: str | os.PathLike[str], *, threads: int | None = None, progress: Progress = None) -> None:
    """Check every byte of a file, and raise `CorruptFileError` if one is wrong."""
    with Checkpoint(path) as checkpoint, checkpoint.explaining(), metered(progress, "Verifying") as meter:
        checkpoint.reader.verify(threads, meter)
