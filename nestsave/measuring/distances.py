"""How far the numbers of one checkpoint are from those of another."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nestsave.measuring.numerics import batches, is_numeric, numbers
from nestsave.opening import Opened
from nestsave.progress import Meter
from nestsave.store.workers import crew
from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import Array
from nestsave.tensors.source import PIECE, Source, pieces, stacked

Pair = tuple[int, int]  # the numbers of an old tensor and a new one


@dataclass
class Distance:
    """How far the new numbers are from the old. The largest changes are those among finite numbers."""

    elements: int = 0
    changed: int = 0
    nonfinite: int = 0  # changed elements that are, or were, NaN or infinite
    max_abs: float | None = None
    max_rel: float | None = None  # as a share of the old value


def between_values(old: Any, new: Any) -> Distance | None:
    if not all(
        isinstance(value, int | float | complex | np.number) and type(value) is not bool for value in (old, new)
    ):
        return None
    arrays = np.array([old]), np.array([new])
    if not all(array.dtype.kind in "iufc" for array in arrays):
        return None
    distance = Distance(1)
    if old != new:
        _add_changes(distance, *arrays)
    return distance


class _Job(NamedTuple):
    old: Source
    new: Source
    runs: list[tuple[int, int]]  # of the old one's bytes
    distance: Distance


def between_tensors(old: Opened, new: Opened, pairs: list[Pair], meter: Meter) -> dict[Pair, Distance]:
    """For the pairs of numbered tensors that can be compared element by element."""
    distances, jobs = {}, list[_Job]()
    checksums = (side.checksums([pair[at] for pair in pairs]) for at, side in enumerate((old, new)))
    for (left, right), ours, theirs in zip(pairs, *checksums):
        before, after = old.forms.form(left), new.forms.form(right)
        is_alike = before.dtype == after.dtype
        if before.shape != after.shape or not (is_alike or (is_numeric(before.dtype) and is_numeric(after.dtype))):
            continue
        distances[left, right] = distance = Distance(math.prod(before.shape))
        runs = [run for run, key in ours.items() if not is_alike or theirs.get(run) != key]
        if (runs or not ours) and (nbytes := before.nbytes):
            jobs.append(_Job(old.source(left), new.source(right), runs or [(0, nbytes)], distance))

    def work(_: int, job: _Job) -> None:
        before, after, runs, distance = job
        width = before.dtype.itemsize
        step = max(PIECE // width, 1)
        for start, stop in runs:
            span = start // width, stop // width, step
            for ours, theirs in zip(_pieces(old, before, *span), _pieces(new, after, *span)):
                _add_piece(distance, ours, dtypes.carried(before.dtype), theirs, dtypes.carried(after.dtype))
                meter.advance(len(ours))

    meter.expect(total := sum(stop - start for _, _, runs, _ in jobs for start, stop in runs))
    crew(_unequal(old, new, jobs, meter), total).run(work)
    return distances


def _unequal(old: Opened, new: Opened, jobs: list[_Job], meter: Meter) -> list[_Job]:
    """Leave out the small tensors whose bytes are the same. Many share a block, so its checksum says little."""
    alike = [job for job in jobs if job.old.dtype == job.new.dtype and job.runs == [(0, job.old.nbytes)]]
    equal = set()
    for batch in batches([job.old for job in alike]):
        if len(own := [alike[at] for at in batch]) > 1:
            before, after = _stacked(old, [job.old for job in own]), _stacked(new, [job.new for job in own])
            equal.update(same := list(map(id, itertools.compress(own, (before == after).all(axis=1)))))
            meter.advance(len(same) * before.shape[1])
    return [job for job in jobs if id(job) not in equal]


def _pieces(found: Opened, tensor: Source, start: int, stop: int, elements: int) -> Iterator[Array]:
    with found.explaining():
        yield from pieces(tensor, start, stop, elements)


def _stacked(found: Opened, tensors: list[Source]) -> Array:
    with found.explaining():
        return stacked(tensors)


def _add_piece(distance: Distance, old: Array, old_type: dtypes.DType, new: Array, new_type: dtypes.DType) -> None:
    if old_type == new_type:
        bits = dtypes.opaque(old_type.itemsize)
        changed = old.view(bits) != new.view(bits)
        if not (count := int(np.count_nonzero(changed))) or not is_numeric(old_type):
            distance.changed += count
            return
        before, after = numbers(old, old_type), numbers(new, new_type)
    else:
        before, after = numbers(old, old_type), numbers(new, new_type)
        changed = (before != after) & ((before == before) | (after == after))
    _add_changes(distance, *((before, after) if changed.all() else (before[changed], after[changed])))


def _add_changes(distance: Distance, old: Array, new: Array) -> None:
    distance.changed += len(old)
    with np.errstate(all="ignore"):
        if not (finite := np.isfinite(old) & np.isfinite(new)).all():
            distance.nonfinite += len(old) - int(np.count_nonzero(finite))
            old, new = old[finite], new[finite]
        if not len(old):
            return
        if np.result_type(old, new).kind in "iu":  # a float would lose a small step between large integers
            change = np.maximum(old, new).astype(np.uint64) - np.minimum(old, new).astype(np.uint64)
        else:
            change = np.abs(np.subtract(new, old, dtype=np.result_type(old, new, np.float64)))
        share = change / np.abs(old if old.dtype.kind in "fc" else old.astype(np.float64))
    largest = change.max()
    distance.max_abs = max(distance.max_abs or 0, int(largest) if change.dtype.kind == "u" else float(largest))
    distance.max_rel = max(distance.max_rel or 0.0, float(np.fmax.reduce(share, initial=0)))  # 0 to -0 gives NaN
