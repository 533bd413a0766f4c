"""A tensor that is stored in pieces: each axis is cut into intervals, and each cell of that grid is one piece."""

import bisect
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

from nestsave.tensors.dtypes import Shape
from nestsave.tensors.regions import Region


class Grid(NamedTuple):
    edges: tuple[list[int], ...]  # for each axis: where each interval starts, then the axis's length

    @classmethod
    def of(cls, shape: Shape, counts: Sequence[int], pieces: list[Shape]) -> Self | None:
        """The grid with `counts` intervals whose cells, in C order, have these shapes, if it covers `shape` exactly."""
        if len(counts) != len(shape) or len(pieces) != math.prod(counts) or set(map(len, pieces)) != {len(shape)}:
            return None
        lengths = [
            [piece[axis] for piece in pieces[:: math.prod(counts[axis + 1 :])][:count]]
            for axis, count in enumerate(counts)
        ]
        if tuple(map(sum, lengths)) != shape or not all(map(all, lengths)):
            return None
        edges = tuple(list(itertools.accumulate(axis, initial=0)) for axis in lengths)
        return cls(edges) if list(itertools.product(*lengths)) == pieces else None

    @property
    def counts(self) -> list[int]:
        return [len(edges) - 1 for edges in self.edges]

    def cells(self, region: Region) -> Iterator[tuple[int, Region]]:
        """The position and the box of each cell between a region's corners. The region must not be empty."""
        spans = (
            range(bisect.bisect_right(edges, axis[0]) - 1, bisect.bisect_right(edges, axis[-1]))
            for edges, axis in zip(self.edges, region)
        )
        for cell in itertools.product(*spans):
            position = 0
            for edges, at in zip(self.edges, cell):
                position = position * (len(edges) - 1) + at
            yield position, tuple(range(edges[at], edges[at + 1]) for edges, at in zip(self.edges, cell))
