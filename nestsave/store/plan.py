"""Decide which datasets a file has, and how their bytes are cut into blocks."""

import collections
import itertools
import math
import operator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nestsave import limits
from nestsave.errors import NestsaveError
from nestsave.store.index import BLOCK, Form
from nestsave.tensors import dtypes, source
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.source import Source

HDF5_DIMENSIONS = 32
_POOLED_BYTES = 64 << 10
_POOL_FROM_COUNT = 256
_POOL_BELOW_AVERAGE = 128 << 10
_CHUNKED_BYTES = 2 << 10  # HDF5's table of a dataset's chunks is larger than this


@dataclass(eq=False)
class Dataset:
    dtype: DType
    shape: Shape
    chunk: Shape | None = None
    tensor: int | None = None  # None for a pool
    blocks: list["PlannedBlock"] = field(default_factory=list)


class PlannedBlock(NamedTuple):
    """A run of one tensor, or several whole tensors.

    It must not refer to its dataset: a cycle would keep the user's tensors alive until the next collection.
    """

    sources: list[Source]
    origin: int | None  # within the one source's bytes, or None for whole tensors
    start: int  # within the dataset's bytes
    length: int
    padded: int
    chunk_width: int | None  # the size of an element, if the block is a chunk

    def fill(self, out: Array) -> None:
        if self.origin is None:
            source.fill_all(self.sources, out)
        else:
            source.fill(self.sources[0], self.origin, out)


class RefusedTensorError(Exception):
    """Carries the tensor's number up to the layer that knows its path."""

    def __init__(self, tensor: int, reason: NestsaveError) -> None:
        super().__init__(tensor, reason)
        self.tensor, self.reason = tensor, reason


@dataclass(frozen=True)
class Plan:
    forms: list[Form]
    tensor_forms: Array
    tensor_starts: Array
    datasets: list[Dataset]


def plan(sources: list[Source], block_bytes: int, chunked: bool) -> Plan:
    forms, tensor_forms = numbered_forms(sources)
    if any(form.dtype.names and dtypes.named(form.dtype.names[0]) is None for form in forms):
        # NumPy calls two structures equal even if only one is aligned.
        forms, tensor_forms = numbered_forms(sources, "dtype.isalignedstruct")
    for number, form in enumerate(forms):
        try:
            dtypes.encode(form.dtype)
            form.check_limits()
        except NestsaveError as error:
            raise RefusedTensorError(int(np.argmax(tensor_forms == number)), error) from None
    form_sizes = [form.nbytes for form in forms]
    sizes = np.array(form_sizes, np.int64)[tensor_forms]

    least_index = int(sizes.sum()) // max(block_bytes, *(form.dtype.itemsize for form in forms), 1) * BLOCK.itemsize
    limits.check_running(f"with chunk_bytes={block_bytes}, the size of /index", least_index, limits.TABLE_BYTES)

    # The forms of each pool. Neighbours of one form load as a single array, three times as fast as each alone.
    pools: dict[DType, list[int]] = {}
    if len(sources) > _POOL_FROM_COUNT and sizes.sum() < _POOL_BELOW_AVERAGE * len(sources):
        for number, size in enumerate(form_sizes):
            if size < _POOLED_BYTES and size <= block_bytes:
                pools.setdefault(forms[number].dtype, []).append(number)
    ranks = np.zeros(len(forms), np.uint32)
    pooled = [number for pool in pools.values() for number in pool]
    ranks[pooled] = range(1, len(pooled) + 1)
    stream = ranks[tensor_forms].argsort(kind="stable")
    lasts = list(itertools.accumulate(map(len, pools.values()), initial=0))
    cuts = ranks[tensor_forms[stream]].searchsorted(lasts, "right").tolist()
    edges, starts = np.zeros(len(sources) + 1, np.int64), np.empty(len(sources), np.int64)
    sizes[stream].cumsum(out=edges[1:])
    starts[stream] = edges[:-1]

    order = stream.tolist()
    datasets = [_named(number, sources[number], block_bytes, chunked) for number in order[: cuts[0]]]
    for low, high in itertools.pairwise(cuts):
        if edges[high] > edges[low]:
            members = list(map(sources.__getitem__, order[low:high]))
            datasets.append(_pool(members, edges[low : high + 1] - edges[low], block_bytes, chunked))
    return Plan(forms, tensor_forms, starts, datasets)


def numbered_forms(sources: list[Source], *also: str) -> tuple[list[Form], Array]:
    """The distinct forms, and each tensor's position among them. `also` names more attributes that tell them apart."""
    numbers: dict[tuple[Any, ...], int] = collections.defaultdict(itertools.count().__next__)
    found = np.fromiter(map(numbers.__getitem__, map(operator.attrgetter("dtype", "shape", *also), sources)), np.uint32)
    return [Form(dtypes.carried(dtype), shape) for dtype, shape, *_ in numbers], found


def _named(number: int, tensor: Source, block_bytes: int, chunked: bool) -> Dataset:
    dataset = Dataset(dtypes.carried(tensor.dtype), tensor.shape, tensor=number)
    if not tensor.nbytes:
        return dataset
    width = tensor.dtype.itemsize
    step, span = max(block_bytes // width, 1) * width, tensor.nbytes
    if chunked and 0 < len(tensor.shape) <= HDF5_DIMENSIONS and tensor.nbytes >= _CHUNKED_BYTES:
        axis, dataset.chunk = _chunk(tensor.shape, step // width)
        step, span = math.prod(dataset.chunk) * width, math.prod(tensor.shape[axis:]) * width
    for origin in range(0, tensor.nbytes, span):
        for start in range(origin, origin + span, step):
            length = min(step, origin + span - start)
            padded = step if dataset.chunk else length
            dataset.blocks.append(
                PlannedBlock([tensor], start, start, length, padded, width if dataset.chunk else None)
            )
    return dataset


def _chunk(shape: Shape, most: int) -> tuple[int, Shape]:
    """The axis to cut, and a chunk of at most `most` elements that is one run in C order and pads little."""
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) <= most)
    count = -(-shape[axis] // (most // math.prod(shape[axis + 1 :])))
    return axis, (*(1,) * axis, -(-shape[axis] // count), *shape[axis + 1 :])


def _pool(sources: list[Source], edges: Array, block_bytes: int, chunked: bool) -> Dataset:
    dtype = dtypes.carried(sources[0].dtype)
    cuts = [0]
    while cuts[-1] < len(sources):
        cuts.append(int(edges.searchsorted(edges[cuts[-1]] + block_bytes, "right")) - 1)
    lengths = [high - low for low, high in itertools.pairwise(edges[cuts].tolist())]
    dataset = Dataset(dtype, (sum(lengths) // dtype.itemsize,))
    chunked = chunked and sum(lengths) >= _CHUNKED_BYTES
    longest = max(lengths)
    if chunked:
        dataset.chunk = (longest // dtype.itemsize,)
        dataset.shape = ((longest * (len(lengths) - 1) + lengths[-1]) // dtype.itemsize,)
    for number, length in enumerate(lengths):
        members = sources[cuts[number] : cuts[number + 1]]
        start, padded = (number * longest, longest) if chunked else (int(edges[cuts[number]]), length)
        dataset.blocks.append(PlannedBlock(members, None, start, length, padded, dtype.itemsize if chunked else None))
    return dataset
