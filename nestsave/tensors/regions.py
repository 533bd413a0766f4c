"""Relate runs of elements in C order to rectangular regions of a tensor."""

import math
from collections.abc import Iterator

from nestsave.tensors.dtypes import Shape

Region = tuple[range, ...]  # the indices taken on each axis, ascending


def whole(shape: Shape) -> Region:
    return tuple(map(range, shape))


def extent(region: Region) -> Shape:
    return tuple(map(len, region))


def slices(region: Region) -> tuple[slice, ...]:
    return tuple(slice(axis.start, axis.stop, axis.step) for axis in region)


def cover(shape: Shape, start: int, stop: int) -> Iterator[tuple[Region, slice]]:
    """Split the elements `start:stop` into a few regions, each with its place within that run."""
    if not shape:
        yield (), slice(0, 1)
        return
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    at = start
    while at < stop:
        origin = [at // stride % length for stride, length in zip(strides, shape)]
        axis = next(axis for axis, stride in enumerate(strides) if at % stride == 0 and at + stride <= stop)
        count = min((stop - at) // strides[axis], shape[axis] - origin[axis])
        region = (
            *(range(index, index + 1) for index in origin[:axis]),
            range(origin[axis], origin[axis] + count),
            *whole(shape[axis + 1 :]),
        )
        yield region, slice(at - start, at - start + count * strides[axis])
        at += count * strides[axis]


def overlap(box: Region, wanted: Region) -> tuple[Region, Region] | None:
    """The shared elements of a region with unit steps and one with any steps, as positions within each."""
    in_box, in_wanted = [], []
    for have, want in zip(box, wanted):
        first = max(0, -((want.start - have.start) // want.step))
        last = min(len(want), -((want.start - have.stop) // want.step))
        if first >= last:
            return None
        in_box.append(range(want[first] - have.start, want[last - 1] - have.start + 1, want.step))
        in_wanted.append(range(first, last))
    return tuple(in_box), tuple(in_wanted)


def within(box: Region, region: Region) -> Region:
    """Positions within a box, as positions within the tensor."""
    return tuple(axis[part] for axis, part in zip(box, slices(region)))


def run_start(shape: Shape, region: Region) -> int | None:
    """The first element of a region that is one run. It must not be empty."""
    first, last = bounds(shape, region)
    return first if last - first == math.prod(extent(region)) else None


def split(shape: Shape, most: int) -> Iterator[tuple[int, Region]]:
    """Regions of at most `most` elements, which are runs and make up a tensor, each after its first element."""
    count = math.prod(shape)
    for start in range(0, count, most):
        for region, run in cover(shape, start, min(start + most, count)):
            yield start + run.start, region


def bounds(shape: Shape, region: Region) -> tuple[int, int]:
    """The shortest run of elements that holds a region, which must not be empty."""
    first = last = 0
    for length, axis in zip(shape, region):
        first, last = first * length + axis[0], last * length + axis[-1]
    return first, last + 1
