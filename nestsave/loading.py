"""Load a tree, restore a target, and verify a file."""

import os
from typing import Any, Unpack

from nestsave.checkpoint import Checkpoint
from nestsave.destinations import check_library, fetch
from nestsave.progress import Progress, metered
from nestsave.restoring import anew, in_place
from nestsave.restoring.matching import match
from nestsave.restoring.options import Matching, Options
from nestsave.restoring.report import Report
from nestsave.restoring.transfer import Transfer
from nestsave.saving import check_path
from nestsave.store.places import StorageOptions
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
    like: Any = None,
    from_rank: int | None = None,
    to: str | None = None,
    device: Any = None,
    mmap: bool = False,
    verify: bool = True,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    **matching: Unpack[Options],
) -> Any:
    """Read the tree that was saved at `path`.

    Args:
        at: The path of the subtree to load.
        select: Patterns for the paths to keep, from `at`. Others are dropped from mappings, and are None elsewhere.
        like: A template. The result has its structure, classes, libraries and devices, with the file's values.
        from_rank: Whose value to take where the ranks of a sharded save had different ones.
        to: The library for all tensors. By default each returns in the library that it was saved from.
        device: Where the tensors go, such as `"cuda:1"`. By default torch tensors load on the CPU.
        mmap: Return copy-on-write views of the file for uncompressed tensors.
        verify: Check the checksum of each block that is read.
        threads: How many threads move bytes.
        progress: False for no bar on a terminal, or a function of bytes done and bytes in all.
        storage_options: For a URL, the options of its fsspec file system.
        matching: With `like`: `rename`, `renumber`, `missing`, `unexpected` and `cast`, as in `load_into`.
    """
    check_library(to)
    thread_count(threads)
    options = Matching.given("load", matching)
    if like is None and options != Matching():
        raise ValueError(f"{', '.join(matching)} can be used only with like=, since there is nothing else to match")
    if like is not None and to is not None:
        raise ValueError("to= cannot be used with like=, whose tensors say which library each value goes to")
    with (
        Checkpoint(path, storage_options) as checkpoint,
        checkpoint.explaining(),
        metered(progress, "Loading") as meter,
    ):
        checkpoint.choose_rank(from_rank)
        if like is not None:
            plan = match(checkpoint, like, at, select, options)
            return anew.restore(plan, Transfer(checkpoint, meter, threads, device, mmap, verify))
        tree = checkpoint.part(at, select)
        tensors = fetch(checkpoint, tree, to=to, device=device, mmap=mmap, verify=verify, threads=threads, meter=meter)
        return build(tree, tensors, libraries.NAMES if to is None else (to,))


def load_into(
    path: str | os.PathLike[str],
    target: Any,
    *,
    at: Path | None = None,
    select: Patterns | None = None,
    from_rank: int | None = None,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
    **matching: Unpack[Options],
) -> Report:
    """Read a file into the tensors, containers, generators and stateful objects of `target`.

    If the two do not fit, this raises `MismatchError` and changes nothing.

    Args:
        at, select, from_rank: The part of the file to use, as in `load`.
        rename: Regular expressions and their replacements, applied in order to the file's paths; or a function.
        renumber: Pair the positions in lists by their order, whatever gaps they have.
        missing: `"keep"` leaves alone what the file does not have.
        unexpected: `"ignore"` skips what the target has no place for.
        cast: Convert tensors to the target's dtypes.
    """
    check_path(path, "load_into(path, target)")
    thread_count(threads)
    options = Matching.given("load_into", matching)
    with (
        Checkpoint(path, storage_options) as checkpoint,
        checkpoint.explaining(),
        metered(progress, "Loading") as meter,
    ):
        checkpoint.choose_rank(from_rank)
        plan = match(checkpoint, target, at, select, options)
        in_place.restore(plan, Transfer(checkpoint, meter, threads))
        return plan.findings.report()


def compare(
    path: str | os.PathLike[str],
    like: Any,
    *,
    at: Path | None = None,
    select: Patterns | None = None,
    from_rank: int | None = None,
    storage_options: StorageOptions = None,
    **matching: Unpack[Options],
) -> Report:
    """The report that a restore into `like` would give, without reading tensor data or changing anything."""
    check_path(path, "compare(path, like)")
    options = Matching.given("compare", matching)
    with Checkpoint(path, storage_options) as checkpoint, checkpoint.explaining():
        checkpoint.choose_rank(from_rank)
        return match(checkpoint, like, at, select, options).findings.report()


def verify(
    path: str | os.PathLike[str],
    *,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> None:
    """Check every byte of a file, and raise `CorruptFileError` if one is wrong."""
    with (
        Checkpoint(path, storage_options) as checkpoint,
        checkpoint.explaining(),
        metered(progress, "Verifying") as meter,
    ):
        checkpoint.reader.verify(threads, meter)
