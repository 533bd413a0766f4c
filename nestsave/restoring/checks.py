"""The few checks that depend on values. They read the file, but change nothing."""

import ctypes
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from nestsave.restoring import casts
from nestsave.restoring.findings import Findings
from nestsave.restoring.report import Difference
from nestsave.restoring.transfer import Fill, Transfer
from nestsave.store.index import Index
from nestsave.tensors import dtypes, regions
from nestsave.text import plain
from nestsave.tree.optimizers import is_distributed

_NO_BYTES = ctypes.c_char * 0


def out_of_range(findings: Findings, fill: Fill, error: casts.RangeError) -> None:
    findings.differ(fill.name, Difference("range", f"holds {error}", dtypes.label(fill.spec.dtype)))


def check_casts(transfer: Transfer, findings: Findings, fills: list[Fill]) -> None:
    risky = [
        fill
        for fill in fills
        if fill.dtype != fill.spec.dtype and isinstance(fill.source, int)
        if not casts.is_safe(fill.dtype, fill.spec.dtype)
    ]
    for fill, _, array in transfer.slabs([part for whole in risky for part in whole.local()]):
        try:
            casts.cast(array, fill.spec.dtype)
        except casts.RangeError as error:
            out_of_range(findings, fill, error)


def conflict(findings: Findings, first: int, second: int) -> None:
    other = plain(findings.texts([first])[0], 80)
    findings.differ(second, Difference("tie", f"differs from {other}", "shares its memory", "select= one of them"))


def equal_by_index(index: Index, first: Fill, second: Fill) -> bool | None:
    """Whether two sources hold the same values, or None if only reading them can tell."""
    if first.dtype != second.dtype or isinstance(first.source, int) != isinstance(second.source, int):
        return False
    if not isinstance(first.source, int):
        return first.source.tobytes() == np.asarray(second.source).tobytes()
    if first.source == second.source:
        return True
    one, other = (_checksums(index, int(fill.source)) for fill in (first, second))
    return None if one is None or other is None or one.keys() != other.keys() else one == other


def _checksums(index: Index, tensor: int) -> dict[int, bytes] | None:
    """By place in the tensor, unless it shares a block with another."""
    if (runs := index.blocks_of(tensor)) is None:
        return None
    found = {}
    for number, low, high, at in runs:
        block = index.block(number)
        if high - low != block.length:
            return None
        found[at] = block.checksum
    return found


def check_ties(transfer: Transfer, findings: Findings, pairs: list[tuple[Fill, Fill]]) -> None:
    firsts, seconds = (transfer.slabs([part for pair in pairs for part in pair[side].local()]) for side in (0, 1))
    for (first, _, one), (second, _, other) in zip(firsts, seconds):
        if one.tobytes() != other.tobytes():
            conflict(findings, first.name, second.name)


@dataclasses.dataclass(slots=True)
class _Span:
    """The addresses that a live tensor touches."""

    fill: Fill
    device: str
    address: int
    strides: tuple[int, ...]
    low: int
    high: int


def _span(fill: Fill) -> _Span:
    tensor, width = fill.tensor, fill.spec.dtype.itemsize
    if fill.spec.library == "torch":
        device, address, strides = str(tensor.device), tensor.data_ptr(), tuple(n * width for n in tensor.stride())
    elif fill.spec.library == "cupy":
        device, address, strides = f"cuda:{tensor.device.id}", tensor.data.ptr, tensor.strides
    else:
        device, address, strides = "cpu", tensor.ctypes.data, tensor.strides
    reaches = [(length - 1) * stride for length, stride in zip(fill.spec.shape, strides)]
    back = sum(reach for reach in reaches if reach < 0)
    return _Span(fill, device, address, strides, address + back, address + sum(reaches) - back + width)


def _bounds(fill: Fill) -> tuple[int, int]:
    tensor, library = fill.tensor, fill.spec.library
    if library == "torch" and tensor.is_contiguous():
        return (address := tensor.data_ptr()), address + tensor.nbytes
    if library == "numpy" and tensor.flags.c_contiguous and tensor.dtype.isbuiltin == 1:
        return (address := ctypes.addressof(_NO_BYTES.from_buffer(tensor))), address + tensor.nbytes
    return (span := _span(fill)).low, span.high


def _crowded(fills: list[Fill]) -> list[Fill]:
    """Leave out the tensors that surely overlap no other, which is nearly all of them."""
    if all(fill.spec.library == "numpy" and fill.tensor.flags.owndata for fill in fills):
        return []
    samples = {type(fill.tensor): fill.tensor for fill in fills}
    local = {cls for cls, tensor in samples.items() if not is_distributed(tensor)}
    fills = [f for f in fills if isinstance(f.source, int) and 0 not in f.spec.shape and type(f.tensor) in local]
    bounds = np.fromiter(itertools.chain.from_iterable(map(_bounds, fills)), np.uint64, 2 * len(fills))
    order = np.argsort(bounds[::2])
    touches = bounds[::2][order][1:] < np.maximum.accumulate(bounds[1::2][order])[:-1]
    return list(map(fills.__getitem__, np.union1d(order[1:][touches], order[:-1][touches]).tolist()))


def _clusters(fills: list[Fill]) -> Iterator[list[_Span]]:
    cluster, high = list[_Span](), 0
    for span in sorted(map(_span, fills), key=lambda span: (span.device, span.low)):
        if cluster and (span.device != cluster[0].device or span.low >= high):
            yield cluster
            cluster, high = [], 0
        cluster.append(span)
        high = max(high, span.high)
    yield cluster


def check_overlaps(transfer: Transfer, findings: Findings, fills: list[Fill]) -> None:
    """Different views of one memory, such as a matrix and its transpose, must agree. A rehearsal tells if they do."""
    for cluster in _clusters(_crowded(fills)):
        if len(cluster) < 2:
            continue
        low = cluster[0].low
        memory = np.empty(max(span.high for span in cluster) - low, np.uint8)
        views: dict[Fill, Any] = {
            span.fill: np.ndarray(span.fill.spec.shape, _bits(span.fill), memory, span.address - low, span.strides)
            for span in cluster
        }
        for rehearsing in (True, False):
            for fill, region, array in transfer.slabs(list(views)):
                part = views[fill][(*regions.slices(region), ...)]
                values = casts.cast(array, fill.spec.dtype).view(_bits(fill))
                if rehearsing:
                    part[...] = values
                elif part.tobytes() != values.tobytes():
                    others = (other for other in reversed(views) if other is not fill)
                    first = next(other for other in others if np.may_share_memory(views[other], views[fill]))
                    conflict(findings, first.name, fill.name)


def _bits(fill: Fill) -> Any:
    return dtypes.opaque(fill.spec.dtype.itemsize)
