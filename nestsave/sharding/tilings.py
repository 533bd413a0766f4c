"""On rank 0: find out which of the tensors that the ranks have at one path are the same, and how their pieces fit."""

import collections
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from nestsave.errors import MismatchError
from nestsave.store.index import Form
from nestsave.tensors import dtypes
from nestsave.text import listing, plain

_DIGEST_BYTES = 16
Holders = dict[int, tuple[int, int]]  # by rank: its position in the tiling's ranks, and which of its pieces it is
Where = Callable[[int], str]  # the path of the tensor, as a rank has it


class Holding(NamedTuple):
    """What a rank has of a tensor, as `Share.description` gives it. Many tensors have the same."""

    dtype: Any
    shape: list[int]
    team: bytes
    boxes: list[list[int]]  # for each piece, the start and the stop on each axis

    @property
    def form(self) -> Form:
        return Form(dtypes.decode(self.dtype), tuple(self.shape))


class Cell(NamedTuple):
    form: Form
    holders: Holders


@dataclass(frozen=True, eq=False)
class Tiling:
    """How a tensor lies on some ranks."""

    form: Form
    ranks: tuple[int, ...]
    cells: list[Cell]  # in C order
    counts: list[int]  # of cells along each axis


class Tilings:
    """A model has few distinct tilings, however many tensors it has, so each is worked out once."""

    def __init__(self, holdings: list[list[Holding]]) -> None:
        self._holdings = holdings  # of each rank
        self._found: dict[Hashable, list[tuple[Tiling, list[int]]]] = {}
        self._tilings: dict[Hashable, Tiling] = {}

    def of(
        self, ranks: tuple[int, ...], holdings: tuple[int, ...], digests: Sequence[bytes], same_form: bool, where: Where
    ) -> list[tuple[Tiling, list[int]]]:
        """The distinct tensors, each with positions in `ranks`. One is what a team has, or several teams have alike."""
        # Of single digests, all that matters is which are equal.
        are_single = max(map(len, digests)) <= _DIGEST_BYTES
        pattern = tuple(map(dict[bytes, int]().setdefault, digests, itertools.count()) if are_single else digests)
        if (key := (ranks, holdings, pattern, same_form)) not in self._found:
            held = [self._holdings[rank][number] for rank, number in zip(ranks, holdings)]
            self._found[key] = []
            for positions in _teams(ranks, held, digests, same_form, where):
                own = tuple(map(ranks.__getitem__, positions))
                if (same := (own, *map(holdings.__getitem__, positions))) not in self._tilings:
                    self._tilings[same] = _tiling(own, list(map(held.__getitem__, positions)), where)
                self._found[key].append((self._tilings[same], positions))
        return self._found[key]


def _teams(
    ranks: Sequence[int], held: list[Holding], digests: Sequence[bytes], same_form: bool, where: Where
) -> list[list[int]]:
    teams: dict[Hashable, list[int]] = collections.defaultdict(list)
    for position, holding in enumerate(held):
        teams[holding.team].append(position)
    for first, *others in [itertools.chain(*teams.values())] if same_form else teams.values():
        for other in others:
            if held[other][:2] != held[first][:2]:
                forms = ((ranks[at], *held[at].form) for at in (first, other))
                found = (f"rank {rank} has {plain(dtypes.label(dtype))} {shape}" for rank, dtype, shape in forms)
                raise MismatchError(
                    f"the ranks disagree on {where(ranks[other])}: {', and '.join(found)}."
                    " If these are different tensors, give each a key of its own."
                )
    alike: dict[Hashable, list[int]] = collections.defaultdict(list)
    for team in teams.values():
        pieces = frozenset(
            (*box, digests[at][piece * _DIGEST_BYTES :][:_DIGEST_BYTES])
            for at in team
            for piece, box in enumerate(held[at].boxes)
        )
        alike[str(held[team[0]].dtype), *held[team[0]].shape, pieces] += team
    return list(alike.values())


def _tiling(ranks: tuple[int, ...], held: list[Holding], where: Where) -> Tiling:
    form, boxes = held[0].form, collections.defaultdict[tuple[int, ...], Holders](dict)
    for position, (rank, holding) in enumerate(zip(ranks, held)):
        for piece, edges in enumerate(holding.boxes):
            boxes[tuple(edges)].setdefault(rank, (position, piece))
    cells = [
        Cell(Form(form.dtype, tuple(stop - start for start, stop in zip(box[::2], box[1::2]))), boxes[box])
        for box in sorted(boxes)
    ]
    axes = [sorted({box[2 * axis : 2 * axis + 2] for box in boxes}) for axis in range(len(form.shape))]
    counts = list(map(len, axes))
    is_grid = len(cells) == math.prod(counts) and all(
        [start for start, _ in cuts] + [length] == [0] + [stop for _, stop in cuts]
        for cuts, length in zip(axes, form.shape)
    )
    if form.nbytes and not is_grid:
        total = sum(math.prod(cell.form.shape) for cell in cells)
        raise MismatchError(
            f"the pieces do not cover {where(ranks[0])} exactly: it has {math.prod(form.shape):,} elements,"
            f" and those of rank {listing(list(map(str, ranks)))} have {total:,}."
            " Every rank of its mesh must save it, at the same path and with the same placements."
        )
    return Tiling(form, ranks, cells, counts)
