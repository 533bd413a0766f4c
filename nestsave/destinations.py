"""Hand loaded arrays to the library that each belongs in."""

import collections
import warnings
from typing import Any

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.packing import parsing
from nestsave.progress import Meter
from nestsave.store.arrays import read_tensors, want_tensor
from nestsave.store.reader import Request
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import listing, plain
from nestsave.tree.nodes import TENSOR, Tree, Type
from nestsave.tree.paths import Paths

_NDARRAY = Type(TENSOR, "numpy")


def check_library(to: str | None) -> None:
    if to is not None and to not in libraries.NAMES:
        raise ValueError(f"to must be one of {listing(list(map(repr, libraries.NAMES)))}, not {to!r}")
    if to is not None and not libraries.installed(to):
        raise ModuleNotFoundError(f"to={to!r} needs {to}, which is not installed", name=to)


def fetch(
    checkpoint: Checkpoint,
    tree: Tree,
    *,
    to: str | None = None,
    device: Any = None,
    mmap: bool = False,
    verify: bool = True,
    threads: int | None = None,
    meter: Meter,
) -> list[Any]:
    """A new tensor for each of `tree.tensors`."""
    numbers = tree.tensor_numbers()
    arrays = read_tensors(checkpoint.reader, numbers, mapped=mmap, verify=verify, threads=threads, meter=meter)
    return _convert(checkpoint, tree, arrays, to)


def fetch_into(checkpoint: Checkpoint, pairs: list[tuple[int, Any]], *, threads: int | None, meter: Meter) -> None:
    """Read numbered tensors into writable NumPy, torch or CuPy tensors of the same shapes and dtypes."""
    request = Request()
    for number, tensor in pairs:
        adapter = libraries.adapter(libraries.library_of(type(tensor)) or "")
        want_tensor(checkpoint.reader, request, number, *adapter.sources([tensor]))
    checkpoint.reader.read(request, verify=True, threads=threads, meter=meter)


def _convert(checkpoint: Checkpoint, tree: Tree, arrays: list[Array], to: str | None) -> list[Any]:
    """A library's tensor for each host array of `tree.tensors`. Those that it cannot hold exactly stay NumPy."""
    carriers = any(dtype.names for dtype, _ in checkpoint.reader.index.forms)
    destinations = [_destination(origin, to) for origin in tree.schema]
    tensors: list[Any] = arrays.copy()
    problems: dict[str, list[int]] = collections.defaultdict(list)

    def wrap(origin: Type, positions: list[int]) -> None:
        chosen = list(map(arrays.__getitem__, positions))
        if carriers and origin.kind != "torch":
            views = {id(array): array.view(dtypes.real(array.dtype)) for array in chosen}
            chosen = [views[id(array)] for array in chosen]
        with parsing(f"a tensor of type {plain(origin.kind)} {plain(origin.name)}"):
            wrapped = libraries.adapter(origin.kind).wrap(chosen, origin.name)
        collections.deque(map(tensors.__setitem__, positions, wrapped), 0)

    for origin in dict.fromkeys(filter(None, destinations)):
        if origin == _NDARRAY and not carriers:
            continue
        mask = np.array([origin == each for each in destinations])[tree.type_column[tree.tensors]]
        if not (positions := np.flatnonzero(mask).tolist()):
            continue
        if origin.kind != libraries.PYTHON and not libraries.installed(origin.kind):
            problems[f"{plain(origin.kind)} is not installed"] += positions
            continue
        holds = libraries.adapter(origin.kind).holds
        if unfit := {dtype for dtype in {arrays[at].dtype for at in positions} if not holds(dtype)}:
            problem = f"{origin.kind} cannot hold {plain(listing(sorted(map(dtypes.label, unfit))))}"
            problem += " (set jax_enable_x64 for 64-bit types)" * (origin.kind == "jax")
            problems[problem] += [at for at in positions if arrays[at].dtype in unfit]
            positions = [at for at in positions if arrays[at].dtype not in unfit]
        wrap(origin, positions)
    if left := sorted(at for positions in problems.values() for at in positions):
        wrap(_NDARRAY, left)
        finder = Paths(tree)
        where = listing([finder.describe(tree.tensors[at], "the tensor") for at in left[:3]], 3, len(left))
        warnings.warn(f"{checkpoint.name}: {'; '.join(problems)}, so these load as NumPy arrays: {where}", stacklevel=4)
    return tensors


def _destination(origin: Type, to: str | None) -> Type | None:
    if origin.core != TENSOR:
        return None
    return origin if to is None or origin.kind in (to, libraries.PYTHON) else Type(TENSOR, to)
