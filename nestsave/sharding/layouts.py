"""Tensors that lie on several processes or devices, as each framework's `*_layout` module shows them."""

import importlib
from collections.abc import Hashable
from typing import Any, Protocol, cast

import numpy as np
from xxhash import xxh3_128_digest

from nestsave.tensors.dtypes import DType, Shape
from nestsave.tensors.regions import Region
from nestsave.tensors.source import Deferred, Source


class Team(bytes):
    """Names the ranks that hold one tensor between them."""

    size: int

    @classmethod
    def of(cls, ranks: list[int]) -> "Team":
        distinct = np.unique(np.array(ranks, "<i8"))
        team = cls(xxh3_128_digest(distinct.tobytes()))
        team.size = len(distinct)
        return team


class Held(Deferred):
    """Stands in a state for a tensor of which this rank has some boxes."""

    def __init__(self, dtype: DType, shape: Shape, team: Team, pieces: list[tuple[Region, Source]]) -> None:
        super().__init__(dtype, shape)
        self.team, self.pieces = team, pieces

    def fill(self, start: int, out: Any) -> None:
        raise TypeError("only the pieces of a sharded tensor have values")


class Spread(Protocol):
    """A tensor to be loaded, of which this process needs some boxes. None of them is empty."""

    boxes: list[Region]

    def open(self, existing: Any) -> list[Any]:
        """Memory for each box: that of an existing tensor, or new memory for None."""

    def close(self) -> Any:
        """The tensor, once that memory is filled."""


class Layout(Protocol):
    def variant(self, tensor: Any) -> str:
        """As an adapter's, but sharded tensors are welcome."""

    def is_global(self, tensor: Any) -> bool:
        """Whether it belongs to several processes."""

    def needs_others(self, tensor: Any) -> bool:
        """Whether `save` would refuse it for that."""

    def identity(self, tensor: Any) -> Hashable: ...

    def held(self, tensor: Any) -> Held: ...


def of(library: str) -> Layout:
    return cast(Layout, importlib.import_module(f"nestsave.sharding.{library}_layout"))
