"""On rank 0: choose the rank that writes each piece, and join what the ranks wrote into the root's index."""

import collections
import heapq
import itertools
from typing import Any

import numpy as np

from nestsave.sharding.tilings import Holders, Tiling
from nestsave.sharding.union import Union
from nestsave.store.index import BLOCK, DataFile, Form, Index
from nestsave.tensors.dtypes import Array
from nestsave.tree.nodes import Tree, put

_LEAST_PART = 4 << 20
Numbers = tuple[int, ...]  # of one tensor, on each rank of its tiling


def _spans(tiling: Tiling, fair_share: int) -> list[tuple[int, int]]:
    """Cuts of a very large replicated tensor, which one rank would still be writing long after the others finished."""
    shape, nbytes = tiling.form.shape, tiling.form.nbytes
    if len(tiling.cells) != 1 or not shape or 2 * nbytes < fair_share:
        return []
    count = min(len(tiling.cells[0].holders), shape[0], nbytes // _LEAST_PART)
    return list(itertools.pairwise(shape[0] * at // count for at in range(count + 1))) if count > 1 else []


def _row_forms(tiling: Tiling, spans: list[tuple[int, int]]) -> list[Form]:
    """A tensor has a row of the index, and then one for each piece if it has several."""
    dtype, shape = tiling.form
    pieces = [Form(dtype, (stop - start, *shape[1:])) for start, stop in spans] or [cell.form for cell in tiling.cells]
    return [tiling.form, *pieces] if len(pieces) > 1 else [tiling.form]


class Assembly:
    def __init__(self, union: Union, size: int) -> None:
        alike: dict[Tiling, list[int]] = collections.defaultdict(list)
        for position, (tiling, _) in enumerate(union.wholes):
            alike[tiling].append(position)
        fair_share = sum(tiling.form.nbytes * len(own) for tiling, own in alike.items()) // size
        spans = {tiling: _spans(tiling, fair_share) for tiling in alike}
        forms = {tiling: _row_forms(tiling, spans[tiling]) for tiling in alike}
        firsts = np.cumsum([0, *(len(forms[tiling]) for tiling, _ in union.wholes)])
        self._forms = dict(zip(dict.fromkeys(itertools.chain(*forms.values())), itertools.count()))
        self._row_forms = np.empty(firsts[-1], np.uint32)
        self._pieces: dict[int, list[int]] = {}
        self._loads = [0] * size
        self._writers = np.full((firsts[-1], 3), -1)  # for a row: a rank, its tensor, and which piece of that
        self._spans: list[dict[int, tuple[int, int]]] = [{} for _ in range(size)]  # by rank and row
        self._shared: list[tuple[int, int, Holders, Numbers]] = []  # the size of a row first
        numbers = [each for _, each in union.wholes]
        # Where there is a choice of writers, it waits until the others are placed.
        for tiling, own in sorted(alike.items(), key=lambda entry: bool(spans[entry[0]])):
            rows, own_numbers = firsts[own], list(map(numbers.__getitem__, own))
            self._row_forms[rows[:, None] + range(len(forms[tiling]))] = list(map(self._forms.get, forms[tiling]))
            if is_pieced := len(forms[tiling]) > 1:
                counts = [len(spans[tiling]), *tiling.counts[1:]] if spans[tiling] else tiling.counts
                self._pieces |= dict.fromkeys(rows.tolist(), counts)
            if spans[tiling]:
                self._split(tiling, rows + 1, own_numbers, spans[tiling])
            else:
                self._offer(tiling, rows + is_pieced, own_numbers)
        for nbytes, row, holders, each in sorted(self._shared, key=lambda entry: (-entry[0], entry[1])):
            self._give(row, nbytes, min(holders, key=self._loads.__getitem__), holders, each)
        order = np.argsort(self._writers[:, 0], kind="stable")
        self._rows = np.split(order, self._writers[order, 0].searchsorted(range(size)))[1:]  # of each rank
        payloads = union.tree.payloads.copy()
        put(payloads, union.tree.tensors, firsts[union.tree.tensor_numbers()].tolist())
        self.tree = Tree(union.tree.schema, union.tree.types, payloads)

    def _offer(self, tiling: Tiling, firsts: Array, numbers: list[Numbers]) -> None:
        """Find writers for the cells of some tensors, whose rows start at `firsts`."""
        table = np.array(numbers)
        for at, (form, holders) in enumerate(tiling.cells):
            rows = firsts + at
            if len(holders) > 1:
                self._shared += zip(itertools.repeat(form.nbytes), rows.tolist(), itertools.repeat(holders), numbers)
                continue
            ((rank, (position, piece)),) = holders.items()
            self._loads[rank] += form.nbytes * len(rows)
            self._writers[rows] = rank, 0, piece
            self._writers[rows, 1] = table[:, position]

    def _split(self, tiling: Tiling, firsts: Array, numbers: list[Numbers], spans: list[tuple[int, int]]) -> None:
        ((form, holders),) = tiling.cells
        for first, each in zip(firsts.tolist(), numbers):
            idle = heapq.nsmallest(len(spans), holders, key=self._loads.__getitem__)
            for row, rank, (start, stop) in zip(itertools.count(first), idle, spans):
                self._give(row, form.nbytes // form.shape[0] * (stop - start), rank, holders, each)
                self._spans[rank][row] = start, stop

    def _give(self, row: int, nbytes: int, rank: int, holders: Holders, numbers: Numbers) -> None:
        position, piece = holders[rank]
        self._loads[rank] += nbytes
        self._writers[row] = rank, numbers[position], piece

    def tasks(self, rank: int) -> list[Any]:
        """What `Share.assigned` takes."""
        rows = self._rows[rank]
        spans = [[int(rows.searchsorted(row)), *span] for row, span in self._spans[rank].items()]
        return [*self._writers[rows, 1:].T.tolist(), spans]

    def index(self, receipts: list[Any]) -> Index:
        """The ranks' streams go end to end."""
        starts, tables, files, before = np.zeros(len(self._row_forms), np.int64), [], list[DataFile](), 0
        for rows, (own_starts, own_blocks, own_files) in zip(self._rows, receipts):
            starts[rows] = np.frombuffer(own_starts, "<i8") + before
            tables.append(blocks := np.frombuffer(own_blocks, BLOCK).copy())
            blocks["file"] += len(files)
            files += map(DataFile._make, own_files)
            before += int(blocks["length"].sum(dtype=np.int64))
        pieces = dict(sorted(self._pieces.items()))
        return Index(list(self._forms), self._row_forms, starts, np.concatenate(tables), files, pieces)


def receipt(index: Index) -> list[Any]:
    """What a rank tells rank 0 of the pieces that it wrote."""
    return [index.tensor_starts.astype("<i8").tobytes(), index.blocks.tobytes(), index.files]
