"""On rank 0: choose the rank that writes each piece, and join what the ranks wrote into the root's index."""

import functools
import heapq
import itertools
from typing import Any

import numpy as np

from nestsave.sharding.union import Box, Union, Whole
from nestsave.store.index import BLOCK, DataFile, Form, Index
from nestsave.tensors.dtypes import DType
from nestsave.tree.nodes import Tree

_LEAST_PART = 4 << 20


def _form(dtype: DType, box: Box) -> Form:
    return Form(dtype, tuple(stop - start for start, stop in zip(box[::2], box[1::2])))


class Assembly:
    def __init__(self, union: Union, size: int) -> None:
        self._forms: list[Form] = []  # of each row
        self._form = functools.cache(_form)
        self._pieces: dict[int, list[int]] = {}
        self._loads = [0] * size
        self._work: list[list[tuple[int, list[int]]]] = [[] for _ in range(size)]  # a row, and the task that fills it
        self._shared: list[tuple[int, list[tuple[int, int]]]] = []
        self._fair_share = sum(whole.form.nbytes for whole in union.wholes) // size
        rows = list(map(self._add, union.wholes))
        for row, holders in sorted(self._shared, key=lambda entry: -self._forms[entry[0]].nbytes):
            self._give(row, min(holders, key=lambda holder: self._loads[holder[0]]))
        for work in self._work:
            work.sort()
        payloads = union.tree.payloads.copy()
        for node in union.tree.tensors:
            payloads[node] = rows[payloads[node]]
        self.tree = Tree(union.tree.schema, union.tree.types, payloads)

    def _add(self, whole: Whole) -> int:
        row, (dtype, shape) = len(self._forms), whole.form
        self._forms.append(whole.form)
        if len(whole.cells) > 1:
            self._pieces[row] = whole.counts
            for box, holders in whole.cells.items():
                self._forms.append(self._form(dtype, box))
                self._offer(holders)
        elif whole.cells:
            (holders,) = whole.cells.values()
            # One rank would still be writing a very large replicated tensor long after the others had finished.
            count = min(len(holders), *shape[:1], whole.form.nbytes // _LEAST_PART)
            if count < 2 or not shape or 2 * whole.form.nbytes < self._fair_share:
                self._offer(holders)
                return row
            self._pieces[row] = [count, *whole.counts[1:]]
            idle = heapq.nsmallest(count, holders, key=lambda holder: self._loads[holder[0]])
            for holder, span in zip(idle, itertools.pairwise(shape[0] * at // count for at in range(count + 1))):
                self._forms.append(Form(dtype, (span[1] - span[0], *shape[1:])))
                self._give(len(self._forms) - 1, holder, *span)
        return row

    def _offer(self, holders: list[tuple[int, int]]) -> None:
        """Find a writer for the newest row. Where there is a choice, it waits until the others are placed."""
        if len(holders) == 1:
            self._give(len(self._forms) - 1, holders[0])
        else:
            self._shared.append((len(self._forms) - 1, holders))

    def _give(self, row: int, holder: tuple[int, int], *span: int) -> None:
        rank, piece = holder
        self._loads[rank] += self._forms[row].nbytes
        self._work[rank].append((row, [piece, *span]))

    def tasks(self, rank: int) -> list[list[int]]:
        """What `Share.assigned` takes."""
        return [task for _, task in self._work[rank]]

    def index(self, receipts: list[Any]) -> Index:
        """The ranks' streams go end to end."""
        starts, tables, files, before = np.zeros(len(self._forms), np.int64), [], list[DataFile](), 0
        for work, (own_starts, own_blocks, own_files) in zip(self._work, receipts):
            starts[[row for row, _ in work]] = np.frombuffer(own_starts, "<i8") + before
            tables.append(blocks := np.frombuffer(own_blocks, BLOCK).copy())
            blocks["file"] += len(files)
            files += map(DataFile._make, own_files)
            before += int(blocks["length"].sum(dtype=np.int64))
        numbered = {form: number for number, form in enumerate(dict.fromkeys(self._forms))}
        numbers = np.fromiter(map(numbered.__getitem__, self._forms), np.uint32, len(self._forms))
        return Index(list(numbered), numbers, starts, np.concatenate(tables), files, self._pieces)


def receipt(index: Index) -> list[Any]:
    """What a rank tells rank 0 of the pieces that it wrote."""
    return [index.tensor_starts.astype("<i8").tobytes(), index.blocks.tobytes(), index.files]
