"""Move tensors from the file into live memory, or into new tensors."""

import collections
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nestsave import collector
from nestsave.checkpoint import Checkpoint
from nestsave.destinations import fetch_into
from nestsave.progress import Meter
from nestsave.restoring import casts, specs
from nestsave.restoring.specs import Spec
from nestsave.sharding.layouts import Spread
from nestsave.store.arrays import read_region, read_tensors
from nestsave.store.index import Form
from nestsave.store.workers import Crew, batches, thread_count
from nestsave.tensors import dtypes, regions
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.regions import Region
from nestsave.tree.nodes import take

_SLAB_BYTES = 4 << 20  # of values that are only passing through
_BATCH_BYTES = 256 << 20  # of values that become new tensors, maybe on a device


@dataclass(eq=False, slots=True)
class Fill:
    """One tensor of the target, and where its values come from."""

    name: int
    source: int | Array  # a tensor of the file, or a number that the file has in its place
    dtype: DType  # of the source
    spec: Spec
    like: Any = None  # the tensor whose device and layout to follow
    tensor: Any = None  # the memory to write, if it exists; in the end, the result
    box: Region | None = None  # the part of the source that it takes, if not all

    def local(self) -> list["Fill"]:
        """What this process needs of the source."""
        spread = specs.spread(self.spec, self.like)
        return [self] if spread is None else [replace(self, box=box) for box in spread.boxes]


@dataclass(frozen=True)
class Transfer:
    checkpoint: Checkpoint
    meter: Meter
    threads: int | None = None
    device: Any = None
    mmap: bool = False
    verify: bool = True

    def run(self, fills: list[Fill]) -> None:
        plain, opened, held = list[Fill](), list[tuple[Fill, Spread]](), 0
        for fill in fills:
            if fill.spec.library == "numpy" or (spread := specs.spread(fill.spec, fill.like)) is None:
                plain.append(fill)
                continue
            for box, memory in zip(spread.boxes, spread.open(fill.tensor)):
                # Each box that this process holds is filled like a tensor of its own.
                library = "numpy" if isinstance(memory, np.ndarray) else fill.spec.library
                spec = Spec(library, fill.spec.dtype, regions.extent(box))
                plain.append(replace(fill, spec=spec, like=memory, tensor=memory, box=box))
                held += memory.nbytes * (library == "numpy")
            opened.append((fill, spread))
            if held > _BATCH_BYTES:
                self._run_and_close(plain, opened)
                plain, opened, held = [], [], 0
        self._run_and_close(plain, opened)

    def open_files(self, fills: list[Fill]) -> None:
        """Find a missing or foreign data file before anything is written."""
        reader, index = self.checkpoint.reader, self.checkpoint.reader.index
        if not index.files:
            return
        needed = np.zeros(len(index.blocks), bool)
        for part in (part for fill in fills if isinstance(fill.source, int) for part in fill.local()):
            for row, _, _ in index.parts(int(part.source), part.box or regions.whole(part.spec.shape)):
                first = index.tensor_starts[row]
                needed[index.block_at(first) : index.block_at(first + index.run_sizes[row] - 1) + 1] = True

        def open_file(_: int, number: int) -> None:
            reader.file(number)

        Crew(np.unique(index.blocks["file"][needed]).tolist(), thread_count(self.threads)).run(open_file)

    def _run_and_close(self, plain: list[Fill], opened: list[tuple[Fill, Spread]]) -> None:
        self._run(plain)
        for fill, spread in opened:
            fill.tensor = spread.close()

    def _run(self, fills: list[Fill]) -> None:
        direct, staged, whole = list[Fill](), list[Fill](), list[Fill]()
        for fill in fills:
            if fill.tensor is None and fill.spec.library != "numpy":
                fill.tensor = specs.allocate(fill.spec, fill.like, self.device)
            if fill.tensor is None:
                if isinstance(fill.source, int):
                    whole.append(fill)
                else:
                    self._make([fill], [fill.source.copy()])
            elif not isinstance(fill.source, int):
                specs.write(fill.spec, fill.tensor, (), casts.cast(fill.source.copy(), fill.spec.dtype))
            else:
                (direct if fill.dtype == fill.spec.dtype else staged).append(fill)
        if direct:
            self._read_into(direct, [fill.tensor for fill in direct])
        for fill, region, array in self.slabs(staged):
            specs.write(fill.spec, fill.tensor, region, casts.cast(array, fill.spec.dtype))
        for batch in self._batches(whole, _BATCH_BYTES):
            arrays = self._read(batch, mapped=self.mmap)
            if len(set(map(id, arrays))) < len(arrays):
                # What is tied only in the file must come apart in the target.
                firsts = dict(zip(map(id, reversed(arrays)), reversed(range(len(arrays)))))
                arrays = [array if firsts[id(array)] == at else _copy(array) for at, array in enumerate(arrays)]
            self._make(batch, arrays)

    @collector.paused()
    def _make(self, fills: list[Fill], arrays: list[Array]) -> None:
        """Tensors that go to one place are made together."""
        groups = collections.defaultdict(list)
        for at, fill in enumerate(fills):
            library, dtype, _, variant = fill.spec
            if fill.dtype != dtype:
                arrays[at] = casts.cast(arrays[at], dtype)
            groups[library, variant, specs.jax_place(fill.like, self.device) if library == "jax" else None].append(at)
        for (library, variant, place), own in groups.items():
            for fill, tensor in zip(take(fills, own), specs.make(library, variant, take(arrays, own), place)):
                fill.tensor = tensor

    def slabs(self, fills: list[Fill]) -> Iterator[tuple[Fill, Region, Array]]:
        """The file's values for these tensors, a few megabytes at a time."""
        for batch in self._batches(fills, _SLAB_BYTES):
            fill, form = batch[0], self._form(batch[0])
            if form.nbytes <= _SLAB_BYTES:
                for fill, array in zip(batch, self._read(batch, mapped=False)):
                    yield fill, regions.whole(array.shape), array
                continue
            self.meter.expect(form.nbytes)
            for _, region in regions.split(form.shape, max(1, _SLAB_BYTES // form.dtype.itemsize)):
                wanted = regions.within(fill.box, region) if fill.box else region
                array = read_region(self.checkpoint.reader, int(fill.source), wanted, threads=self.threads)
                self.meter.advance(array.nbytes)
                yield fill, region, array

    def _form(self, fill: Fill) -> Form:
        form = self.checkpoint.reader.index.form(int(fill.source))
        return form._replace(shape=regions.extent(fill.box)) if fill.box else form

    def _batches(self, fills: list[Fill], most: int) -> Iterator[list[Fill]]:
        size = self.checkpoint.reader.index.tensor_sizes.item
        return batches(fills, lambda fill: self._form(fill).nbytes if fill.box else size(fill.source), most)

    def _read_into(self, fills: list[Fill], tensors: list[Any]) -> None:
        numbers: list[Any] = [fill.source for fill in fills]
        boxes = {at: fill.box for at, fill in enumerate(fills) if fill.box}
        fetch_into(self.checkpoint, numbers, tensors, boxes, verify=self.verify, threads=self.threads, meter=self.meter)

    def _read(self, fills: list[Fill], *, mapped: bool) -> list[Array]:
        if any(fill.box for fill in fills):
            arrays = [np.empty(form.shape, form.dtype) for form in map(self._form, fills)]
            self._read_into(fills, arrays)
            return arrays
        numbers, reader = np.array([fill.source for fill in fills], np.int64), self.checkpoint.reader
        return read_tensors(reader, numbers, mapped=mapped, verify=self.verify, threads=self.threads, meter=self.meter)


def _copy(array: Array) -> Array:
    """With the padding of a structure, which NumPy's own copy skips."""
    return np.ndarray(array.shape, array.dtype, dtypes.as_bytes(array).copy())
