"""Read tensors into the library and the device that each belongs on."""

import collections
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from nestsave import collector
from nestsave.checkpoint import Checkpoint
from nestsave.packing import parsing
from nestsave.progress import Meter
from nestsave.store.arrays import put_box, read_tensors, want_box, want_tensors
from nestsave.store.reader import Request
from nestsave.store.workers import batches
from nestsave.tensors import dtypes, libraries, regions, staging
from nestsave.tensors.dtypes import Array
from nestsave.tensors.regions import Region
from nestsave.text import listing, plain, size
from nestsave.tree.nodes import NDARRAY, TENSOR, Tree, Type, put, take
from nestsave.tree.paths import Paths

_BATCH_BYTES = 128 << 20  # of host copies on their way to a device


def check_library(to: str | None) -> None:
    if to is None:
        return
    if to not in libraries.NAMES:
        raise ValueError(f"to must be one of {listing(list(map(repr, libraries.NAMES)))}, not {to!r}")
    if reason := libraries.unavailable(to):
        raise (RuntimeError if libraries.installed(to) else ModuleNotFoundError)(f"cannot load to={to!r}: {reason}")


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
    if to == "numpy" and libraries.parse_device(device)[0] not in ("", "cpu"):
        raise ValueError(f"NumPy arrays cannot go on device={device!r}; use to='torch', 'jax' or 'cupy'")
    reader, numbers = checkpoint.reader, tree.tensor_numbers()

    def read(chosen: Array) -> list[Array]:
        return read_tensors(reader, chosen, mapped=mmap, verify=verify, threads=threads, meter=meter)

    groups = _groups(checkpoint, tree, numbers, to, device)
    if list(groups) == [NDARRAY] and not any(dtype.names for dtype, _ in reader.index.forms):
        return read(numbers)
    places = {origin.kind: libraries.adapter(origin.kind).device(device) for origin in groups}
    tensors: list[Any] = [None] * len(numbers)
    for library, place in places.items():
        adapter, own = libraries.adapter(library), {key: at for key, at in groups.items() if key.kind == library}
        distinct = np.unique(numbers[np.concatenate(list(own.values()))])
        if place is None:
            made = dict(zip(distinct.tolist(), adapter.from_host(read(distinct), None)))
        else:
            with _device_memory(checkpoint, library, distinct):
                made = {number: adapter.empty(*reader.index.form(number), place) for number in distinct.tolist()}
                own_memory = {number: tensor for number, tensor in made.items() if tensor is not None}
                fetch_into(
                    checkpoint, [*own_memory], [*own_memory.values()], verify=verify, threads=threads, meter=meter
                )
                rest = [number for number, tensor in made.items() if tensor is None]
                for batch in batches(rest, reader.index.tensor_sizes.item, _BATCH_BYTES):
                    made.update(zip(batch, adapter.from_host(read(np.array(batch)), place)))
        for origin, positions in own.items():
            with parsing(f"a tensor of type {library} {plain(origin.name)}"):
                dressed = adapter.dress(list(map(made.__getitem__, numbers[positions].tolist())), origin.name)
            collections.deque(map(tensors.__setitem__, positions.tolist(), dressed), 0)
    return tensors


def fetch_into(
    checkpoint: Checkpoint,
    numbers: list[int],
    tensors: list[Any],
    boxes: Mapping[int, Region] = {},
    *,
    verify: bool = True,
    threads: int | None,
    meter: Meter,
) -> None:
    """Read numbered tensors into writable ones of the same dtypes. By position, some take only one of `boxes`."""
    reader, request, scattered = checkpoint.reader, Request(), list[Any]()
    with collector.paused():
        targets, whole, others = _targets(tensors), list[int](), list[int]()
        for at, target in enumerate(targets):
            (whole if type(target) is np.ndarray and at not in boxes else others).append(at)
        want_tensors(reader, request, np.array(take(numbers, whole), np.int64), take(targets, whole))
        for at in others:
            box = boxes.get(at) or regions.whole(targets[at].shape)
            if not want_box(reader, request, numbers[at], box, targets[at]):
                scattered.append((numbers[at], box, targets[at]))
    with staging.session():
        reader.read(request, verify=verify, threads=threads, meter=meter)
        for number, box, target in scattered:
            put_box(reader, number, box, target, threads=threads, meter=meter)


def _targets(tensors: list[Any]) -> list[Any]:
    targets, classes = tensors.copy(), list(map(type, tensors))
    for cls in set(classes) - {np.ndarray}:
        own = [at for at, found in enumerate(classes) if found is cls]
        put(targets, own, libraries.adapter(libraries.library_of(cls) or "").targets(take(tensors, own)))
    return targets


def _groups(checkpoint: Checkpoint, tree: Tree, numbers: Array, to: str | None, device: Any) -> dict[Type, Array]:
    """Positions in `tree.tensors`, by what they load as. What a library cannot hold exactly stays NumPy."""
    index, types = checkpoint.reader.index, tree.type_column[tree.tensors]
    groups: dict[Type, list[Array]] = collections.defaultdict(list)
    problems: dict[str, list[Array]] = collections.defaultdict(list)
    kept = {*libraries.NAMES, libraries.PYTHON}
    if to is None and libraries.parse_device(device)[0] == "cpu":
        kept.remove("cupy")
    for number in np.flatnonzero(np.bincount(types)).tolist():
        origin, positions = tree.schema[number], np.flatnonzero(types == number)
        if to is not None and origin.kind not in (to, libraries.PYTHON):
            origin = Type(TENSOR, to)
        elif origin.kind not in kept:
            origin = NDARRAY
        if reason := libraries.unavailable(origin.kind):
            problems[plain(reason)].append(positions)
            continue
        if origin.kind != "numpy":
            forms, holds = index.tensor_forms[numbers[positions]], libraries.adapter(origin.kind).holds
            if unfit := [form for form in set(forms.tolist()) if not holds(index.forms[form].dtype)]:
                labels = listing(sorted({plain(dtypes.label(index.forms[form].dtype)) for form in unfit}))
                hint = " (set jax_enable_x64 for 64-bit types)" * (origin.kind == "jax")
                problems[f"{origin.kind} cannot hold {labels}{hint}"].append(positions[np.isin(forms, unfit)])
                positions = positions[~np.isin(forms, unfit)]
        groups[origin].append(positions)
    if problems:
        left = np.sort(np.concatenate([positions for found in problems.values() for positions in found]))
        groups[NDARRAY].append(left)
        finder = Paths(tree)
        where = listing([finder.describe(tree.tensors[at], "the tensor") for at in left[:3]], 3, len(left))
        warnings.warn(f"{checkpoint.name}: {'; '.join(problems)}, so these load as NumPy arrays: {where}", stacklevel=4)
    return {origin: np.concatenate(found) for origin, found in groups.items()}


@contextmanager
def _device_memory(checkpoint: Checkpoint, library: str, numbers: Array) -> Iterator[None]:
    """Each library has its own error for a full device."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if "out of memory" not in str(error).lower():
            raise
        needed = size(checkpoint.reader.index.tensor_sizes[numbers].sum())
        raise MemoryError(
            f"{checkpoint.name}: the device has no room for {needed} of {library} tensors."
            " Free some memory, load a part with select=, or fill an existing model with load_into."
        ) from error
