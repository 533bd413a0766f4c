"""Stream each tensor's minimum, maximum, mean and histogram."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestsave.measuring.numerics import batches, is_numeric, numbers
from nestsave.opening import Opened
from nestsave.progress import Meter
from nestsave.store.workers import crew
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import PIECE, Source, pieces, stacked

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
    tensors = [number for number in dict.fromkeys(tensors) if is_numeric(found.forms.form(number).dtype)]
    sources = list(map(found.source, tensors))
    results: dict[int, Stats] = {}

    def work(_: int, batch: list[int]) -> None:
        with np.errstate(all="ignore"):
            results.update(zip([tensors[at] for at in batch], _stats([sources[at] for at in batch], meter)))

    meter.expect(total := sum(tensor.nbytes for tensor in sources))
    # The largest go first, so that no thread is left alone with one at the end.
    crew(sorted(batches(sources), key=lambda batch: -sources[batch[0]].nbytes), total).run(work)
    return results


def _finite(data: Array, dtype: DType) -> Iterator[tuple[Array, Array, int]]:
    """From a row of bytes for each tensor: some rows, their finite values, and the NaNs in each of them."""
    values = numbers(data, dtype)
    values = np.abs(values.astype(np.complex128)) if values.dtype.kind == "c" else values
    if values.dtype.kind != "f" or (finite := np.isfinite(values)).all():
        yield np.arange(len(values)), values, 0
        return
    is_whole = finite.all(axis=1)
    yield np.flatnonzero(is_whole), values[is_whole], 0
    for row in np.flatnonzero(~is_whole):
        yield np.array([row]), values[row][finite[row]][None], int(np.isnan(values[row]).sum())


def _stats(tensors: list[Source], meter: Meter) -> list[Stats]:
    """Of one tensor, or of several small ones of one dtype and size."""
    first, size = tensors[0], math.prod(tensors[0].shape)

    def runs() -> Iterator[tuple[list[tuple[Array, Array, int]], int]]:
        for data in [stacked(tensors)] if len(tensors) > 1 else (piece[None] for piece in pieces(first)):
            yield list(_finite(data, first.dtype)), data.size

    kept = list(runs()) if first.nbytes <= PIECE else None
    lows, highs = (np.full(len(tensors), end, object) for end in (math.inf, -math.inf))  # to keep integers exact
    shares, (counts, nans) = np.zeros(len(tensors)), np.zeros((2, len(tensors)), np.int64)
    for parts, nbytes in kept or runs():
        for rows, values, nan in parts:
            counts[rows] += values.shape[1]
            nans[rows] += nan
            if values.size:
                lows[rows] = np.minimum(lows[rows], _items(values.min(axis=1)))
                highs[rows] = np.maximum(highs[rows], _items(values.max(axis=1)))
                totals = values.sum(axis=1, dtype=np.float64) / size
                if (overflows := ~np.isfinite(totals)).any():
                    totals[overflows] = (values[overflows] / size).sum(axis=1)
                shares[rows] += totals
        meter.advance(nbytes // 2)
    histograms, is_spread = np.zeros((len(tensors), BINS), np.int64), lows < highs
    if is_spread.any():  # the bins are known only now, so a large tensor is read twice
        for parts, nbytes in kept or runs():
            for rows, values, _ in parts:
                if values.size:
                    histograms[rows] += _bins(values, lows[rows], highs[rows])
            meter.advance(nbytes - nbytes // 2)
    else:
        meter.advance((total := first.nbytes * len(tensors)) - total // 2)
    histograms[~is_spread] = np.outer(counts[~is_spread], np.arange(BINS) == 0)
    return [
        Stats(low, high, min(max(share * (size / count), low), high), histogram, nan, size - count - nan)
        if count
        else Stats(None, None, None, histogram, nan, size - nan)
        for low, high, share, count, nan, histogram in zip(
            *(column.tolist() for column in (lows, highs, shares, counts, nans, histograms))
        )
    ]


def _items(values: Array) -> Array:
    """As Python's own numbers."""
    return (values if values.dtype.kind in "iu" else values.astype(np.float64)).astype(object)


def _bins(values: Array, lows: Array, highs: Array) -> Array:
    """Counting what lies below each edge is five times as fast as `np.histogram`, and fails on no range."""
    steps: Any = np.arange(1, BINS)[:, None]
    if values.dtype.kind == "f":
        edges = lows.astype(np.float64) / BINS * (BINS - steps) + highs.astype(np.float64) / BINS * steps
    else:
        edges = lows - (lows - highs) * steps.astype(object) // BINS
    below = np.zeros((BINS + 1, len(values)), np.int64)
    for at, edge in enumerate(edges.astype(values.dtype), 1):
        below[at] = np.count_nonzero(values < edge[:, None], axis=None if len(values) == 1 else 1)
    below[-1] = values.shape[1]
    return np.diff(below, axis=0).T
