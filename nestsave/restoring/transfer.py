"""Move tensors from the file into live memory, or into new tensors."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.destinations import fetch_into
from nestsave.progress import Meter
from nestsave.restoring import casts, specs
from nestsave.restoring.specs import Spec
from nestsave.store.arrays import read_region, read_tensors
from nestsave.store.index import Form
from nestsave.tensors import regions
from nestsave.tensors.dtypes import Array, DType
from nestsave.tree.optimizers import is_distributed

_SLAB_BYTES = 4 << 20  # of values that are only passing through
_BATCH_BYTES = 256 << 20  # of values that become new tensors, maybe on a device


@dataclass(eq=False, slots=True)
class Fill:
    """One tensor of the target, and where its values come from."""

    name: int
    source: int | Array  # a tensor of the file, or a number that the file has in its place
    dtype: DType  # of the source
    spec: Spec
    tensor: Any = None  # the memory to write, if it exists; in the end, the result


@dataclass(frozen=True)
class Transfer:
    checkpoint: Checkpoint
    meter: Meter
    threads: int | None = None
    device: Any = None
    mmap: bool = False
    verify: bool = True

    def run(self, fills: list[Fill]) -> None:
        direct: list[tuple[int, Any]] = []
        staged, whole = list[Fill](), list[Fill]()
        for fill in fills:
            if fill.tensor is None:
                fill.tensor = specs.allocate(fill.spec, self.device)
            if not isinstance(fill.source, int):
                self._put(fill, fill.source.copy())
            elif fill.tensor is None or is_distributed(fill.tensor):
                whole.append(fill)
            elif fill.dtype == fill.spec.dtype:
                direct.append((fill.source, fill.tensor))
            else:
                staged.append(fill)
        if direct:
            fetch_into(self.checkpoint, direct, verify=self.verify, threads=self.threads, meter=self.meter)
        for fill, region, array in self.slabs(staged):
            specs.write(fill.spec, fill.tensor, region, casts.cast(array, fill.spec.dtype))
        for batch in self._batches(whole, _BATCH_BYTES):
            seen = set()
            for fill, array in zip(batch, self._read(batch, mapped=self.mmap)):
                # What is tied only in the file must come apart in the target.
                self._put(fill, array.copy() if id(array) in seen else array)
                seen.add(id(array))

    def _put(self, fill: Fill, array: Array) -> None:
        array = casts.cast(array, fill.spec.dtype)
        if fill.tensor is None:
            fill.tensor = specs.make(fill.spec, array, self.device)
        else:
            specs.write(fill.spec, fill.tensor, regions.whole(array.shape), array)

    def slabs(self, fills: list[Fill]) -> Iterator[tuple[Fill, regions.Region, Array]]:
        """The file's values for these tensors, a few megabytes at a time."""
        for batch in self._batches(fills, _SLAB_BYTES):
            fill, form = batch[0], self._form(batch[0])
            if form.nbytes <= _SLAB_BYTES:
                for fill, array in zip(batch, self._read(batch, mapped=False)):
                    yield fill, regions.whole(array.shape), array
                continue
            self.meter.expect(form.nbytes)
            count, step = math.prod(form.shape), max(1, _SLAB_BYTES // form.dtype.itemsize)
            for start in range(0, count, step):
                for region, _ in regions.cover(form.shape, start, min(start + step, count)):
                    array = read_region(self.checkpoint.reader, int(fill.source), region, threads=self.threads)
                    self.meter.advance(array.nbytes)
                    yield fill, region, array

    def _form(self, fill: Fill) -> Form:
        return self.checkpoint.reader.index.form(int(fill.source))

    def _batches(self, fills: list[Fill], most: int) -> Iterator[list[Fill]]:
        batch, total = list[Fill](), 0
        for fill in fills:
            size = self._form(fill).nbytes
            if batch and total + size > most:
                yield batch
                batch, total = [], 0
            batch.append(fill)
            total += size
        if batch:
            yield batch

    def _read(self, fills: list[Fill], *, mapped: bool) -> list[Array]:
        numbers, reader = np.array([fill.source for fill in fills], np.int64), self.checkpoint.reader
        return read_tensors(reader, numbers, mapped=mapped, verify=self.verify, threads=self.threads, meter=self.meter)
