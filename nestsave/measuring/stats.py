"""Stream each tensor's minimum, maximum, mean and histogram."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from nestsave.measuring.numerics import is_numeric, numbers
from nestsave.opening import Opened
from nestsave.progress import Meter
from nestsave.store.workers import crew
from nestsave.tensors.dtypes import Array
from nestsave.tensors.source import PIECE, Source, pieces

BINS = 10


@dataclass(frozen=True)
class Stats:
    """Of the finite elements, or of their magnitudes if they are complex. None where there are none."""

    min: float | None
    max: float | None
    mean: float | None
    histogram: list[int]  # equal bins from the minimum to the maximum
    nan: int
    inf: int


def measure(found: Opened, tensors: list[int], meter: Meter) -> dict[int, Stats]:
    """For those of these numbered tensors that hold numbers."""
    sources = {number: found.source(number) for number in tensors if is_numeric(found.forms.form(number).dtype)}
    results: dict[int, Stats] = {}

    def work(_: int, number: int) -> None:
        with np.errstate(all="ignore"):
            results[number] = _stats(sources[number], meter)

    meter.expect(total := sum(tensor.nbytes for tensor in sources.values()))
    # The largest go first, so that no thread is left alone with one at the end.
    crew(sorted(sources, key=lambda number: -sources[number].nbytes), total).run(work)
    return results


def _stats(tensor: Source, meter: Meter) -> Stats:
    def runs() -> Iterator[tuple[Array, int, int]]:
        """The finite values of each piece, how many NaNs it has, and its size."""
        for piece in pieces(tensor):
            values = numbers(piece, tensor.dtype)
            values = np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values
            if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
                yield values, 0, len(piece)
            else:
                yield values[finite], int(np.isnan(values).sum()), len(piece)

    kept = list(runs()) if tensor.nbytes <= PIECE else None
    size = math.prod(tensor.shape)
    low, high, share, count, nan = math.inf, -math.inf, 0.0, 0, 0
    for values, nans, nbytes in kept or runs():
        count, nan = count + len(values), nan + nans
        if len(values):
            low, high = min(low, _item(values.min())), max(high, _item(values.max()))
            total = float(values.sum(dtype=np.float64))
            share += total / size if math.isfinite(total) else float((values / size).sum())
        meter.advance(nbytes // 2)
    histogram = np.zeros(BINS, np.int64)
    if low < high:  # the bins are known only now, so a large tensor is read twice
        for values, _, nbytes in kept or runs():
            histogram += _bins(values, low, high)
            meter.advance(nbytes - nbytes // 2)
    else:
        histogram[0] = count
        meter.advance(tensor.nbytes - tensor.nbytes // 2)
    if not count:
        return Stats(None, None, None, histogram.tolist(), nan, size - nan)
    return Stats(low, high, min(max(share * (size / count), low), high), histogram.tolist(), nan, size - count - nan)


def _item(number: np.generic) -> float:
    return int(number.item()) if number.dtype.kind in "iu" else float(number.item())


def _bins(values: Array, low: float, high: float) -> Array:
    """Counting what lies below each edge is five times as fast as `np.histogram`, and fails on no range."""
    if values.dtype.kind == "f":
        edges = [values.dtype.type(low / BINS * (BINS - at) + high / BINS * at) for at in range(1, BINS)]
    else:
        edges = [low - (low - high) * at // BINS for at in range(1, BINS)]
    return np.diff([0, *(np.count_nonzero(values < edge) for edge in edges), len(values)])
