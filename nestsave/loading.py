"""Load a tree, and verify a file."""

import collections
import os
import warnings
from typing import Any

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.packing import parsing
from nestsave.progress import Progress, metered
from nestsave.store.arrays import read_tensors
from nestsave.store.workers import thread_count
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import listing, plain
from nestsave.tree.build import build
from nestsave.tree.nodes import TENSOR, Tree, Type
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns


def load(
    path: str | os.PathLike[str],
    *,
    at: Path | None = None,
    select: Patterns | None = None,
    to: str | None = None,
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
        mmap: Return copy-on-write views of the file for uncompressed tensors.
        verify: Check the checksum of each block that is read.
        threads: How many threads move bytes.
        progress: False for no bar on a terminal, or a function of bytes done and bytes in all.
    """
    check_library(to)
    thread_count(threads)
    with Checkpoint(path) as checkpoint, checkpoint.explaining(), metered(progress, "Loading") as meter:
        tree = checkpoint.part(at, select)
        numbers = tree.tensor_numbers()
        arrays = read_tensors(checkpoint.reader, numbers, mapped=mmap, verify=verify, threads=threads, meter=meter)
        return build(tree, convert(checkpoint.name, tree, arrays, to), libraries.NAMES if to is None else (to,))


def verify(path: str | os.PathLike[str], *, threads: int | None = None, progress: Progress = None) -> None:
    """Check every byte of a file, and raise `CorruptFileError` if one is wrong."""
    with Checkpoint(path) as checkpoint, checkpoint.explaining(), metered(progress, "Verifying") as meter:
        checkpoint.reader.verify(threads, meter)


def check_library(to: str | None) -> None:
    if to is not None and to not in libraries.NAMES:
        raise ValueError(f"to must be one of {listing(list(map(repr, libraries.NAMES)))}, not {to!r}")
    if to is not None and not libraries.installed(to):
        raise ModuleNotFoundError(f"to={to!r} needs {to}, which is not installed", name=to)


def convert(name: str, tree: Tree, arrays: list[Array], to: str | None) -> list[Any]:
    """A library's tensor for each host array of `tree.tensors`. Those that it cannot hold exactly stay NumPy."""
    tensors: list[Any] = arrays.copy()
    types = tree.type_column[tree.tensors]
    problems: dict[str, list[int]] = collections.defaultdict(list)
    destinations = [_destination(origin, to) if origin.core == TENSOR else None for origin in tree.schema]
    for origin in dict.fromkeys(filter(None, destinations)):
        if origin == Type(TENSOR, "numpy"):
            continue
        if not (positions := np.flatnonzero(np.array([origin == each for each in destinations])[types]).tolist()):
            continue
        if origin.kind != libraries.PYTHON and not (
            origin.kind in libraries.NAMES and libraries.installed(origin.kind)
        ):
            problems[f"{plain(origin.kind)} is not installed"] += positions
            continue
        adapter = libraries.adapter(origin.kind)
        if unfit := {dtype for dtype in {arrays[at].dtype for at in positions} if not adapter.holds(dtype)}:
            labels = listing(sorted(map(dtypes.label, unfit)))
            hint = " (set jax_enable_x64 for 64-bit types)" if origin.kind == "jax" else ""
            problems[f"{origin.kind} cannot hold {labels}{hint}"] += [
                at for at in positions if arrays[at].dtype in unfit
            ]
            positions = [at for at in positions if arrays[at].dtype not in unfit]
        with parsing(f"a tensor of type {plain(origin.kind)} {plain(origin.name)}"):
            wrapped = adapter.wrap(list(map(arrays.__getitem__, positions)), origin.name)
        collections.deque(map(tensors.__setitem__, positions, wrapped), 0)
    if problems:
        left = sorted(at for positions in problems.values() for at in positions)
        finder = Paths(tree)
        where = listing([finder.describe(tree.tensors[at], "the tensor") for at in left[:3]], 3, len(left))
        warnings.warn(f"{name}: {'; '.join(problems)}, so these load as NumPy arrays: {where}", stacklevel=3)
    return tensors


def _destination(origin: Type, to: str | None) -> Type:
    return origin if to is None or origin.kind in (to, libraries.PYTHON) else Type(TENSOR, to)
