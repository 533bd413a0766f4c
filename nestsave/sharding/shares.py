"""What one rank has of a state, and how it describes that to rank 0."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from xxhash import xxh3_128

from nestsave import jobs, saving
from nestsave.errors import UnsupportedTypeError
from nestsave.saving import Contents
from nestsave.sharding import layouts
from nestsave.sharding.exchange import Exchange
from nestsave.sharding.layouts import Held, Team
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, thread_count
from nestsave.tensors import dtypes, libraries, regions, source, staging
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.regions import Region
from nestsave.tensors.source import Deferred, Source
from nestsave.tree import classes, registry, split, tables
from nestsave.tree.erase import erase
from nestsave.tree.nodes import TENSOR, Parts, Tree, Type
from nestsave.tree.select import Patterns
from nestsave.tree.select import select as selected

_GLOBAL = ("torch", "jax")


class _Holding(NamedTuple):
    """What this rank has of a tensor."""

    dtype: DType
    shape: Shape
    team: Team
    boxes: tuple[Region, ...]  # of its pieces


@dataclass(frozen=True)
class Share(Contents):
    """The payload of a tensor node is a position in `holdings`. Each source is a piece of the tensor in `owners`."""

    distinct: list[_Holding]
    holdings: list[int]  # positions in `distinct`
    owners: list[int]
    exchange: Exchange

    @cached_property
    def _nodes(self) -> dict[int, list[int]]:
        nodes = collections.defaultdict(list)
        for node in self.tree.tensors:
            nodes[self.tree.payloads[node]].append(node)
        return nodes

    def nodes(self, tensor: int) -> list[int]:
        return self._nodes[self.owners[tensor]]

    def description(self, threads: int | None) -> list[Any]:
        """Everything but the tensors' values. A digest stands for values that another team may have too."""
        digests = self._digests(threads)
        distinct = [
            [self._dtype(number), list(shape), bytes(team), [_edges(box) for box in boxes]]
            for number, (_, shape, team, boxes) in enumerate(self.distinct)
        ]
        return [*tables.encode(self.tree, saving.erase_metadata(None)), distinct, self.holdings, digests]

    def _dtype(self, holding: int) -> Any:
        try:
            return dtypes.encode(self.distinct[holding].dtype)
        except UnsupportedTypeError as error:
            where = self._finder.describe(self._nodes[self.holdings.index(holding)][0], "the state")
            raise UnsupportedTypeError(f"cannot save {where}: {error}") from None

    def _digests(self, threads: int | None) -> list[bytes]:
        """For each tensor, those of its pieces end to end."""
        digests, scratch = dict[int, bytes](), Scratch()

        def compute(_: int, number: int) -> None:
            piece, digest = self.sources[number], xxh3_128()
            if not isinstance(piece, Deferred) and piece.flags.c_contiguous:
                digest.update(dtypes.as_bytes(piece).data)
            else:
                step = max(JOB_BYTES // piece.dtype.itemsize, 1) * piece.dtype.itemsize
                for start in range(0, piece.nbytes, step):
                    source.fill(piece, start, part := scratch.take("part", min(step, piece.nbytes - start)))
                    digest.update(part.data)
            digests[number] = digest.digest()

        is_partial = [holding.team.size < self.exchange.size for holding in self.distinct]
        doubtful = [at for at, owner in enumerate(self.owners) if is_partial[self.holdings[owner]]]
        with staging.session():
            Crew(doubtful, thread_count(threads, least=1)).run(compute)
        joined = [b""] * len(self.holdings)
        for at in doubtful:
            joined[self.owners[at]] += digests[at]
        return joined

    def assigned(self, tasks: list[Any]) -> Self:
        """Only some pieces: a tensor for each, which of its pieces, and for a few of them a range of the first axis."""
        owners, pieces, spans = tasks
        sources = list(map(self.sources.__getitem__, (np.searchsorted(self.owners, owners) + pieces).tolist()))
        for at, start, stop in spans:
            sources[at] = _Rows(sources[at], start, stop)
        return replace(self, sources=sources, owners=owners)


def _edges(box: Region) -> list[int]:
    return [edge for axis in box for edge in (axis.start, axis.stop)]


class _Rows(Deferred):
    def __init__(self, whole: Source, start: int, stop: int) -> None:
        super().__init__(whole.dtype, (stop - start, *whole.shape[1:]))
        self._whole, self._start = whole, whole.nbytes // whole.shape[0] * start

    def fill(self, start: int, out: Array) -> None:
        source.fill(self._whole, self._start + start, out)


def _splitter(cls: type) -> split.Splitter:
    if cls in registry.BY_CLASS or not (
        (library := libraries.library_of(cls)) == "jax" or classes.is_a(cls, "torch.distributed.tensor", "DTensor")
    ):
        return split.splitter(cls)
    assert library is not None
    variant, tensor_type = layouts.of(library).variant, functools.cache(lambda name: Type(TENSOR, library, name))
    return lambda tensor: Parts(tensor_type(variant(tensor)), tensor)


def collect(
    state: Any,
    select: Patterns | None,
    metadata: Mapping[Any, Any] | None,
    sharded: bool | None,
    check: Callable[[], None] = lambda: None,
) -> Contents:
    """A `Share` if `sharded` says so, or for None if `save` would refuse the state as sharded. Rank 0 calls `check`."""
    if sharded not in (None, False, True):
        raise TypeError(f"sharded must be True, False or None, not {sharded!r}")
    tree = None
    if sharded is None:
        tree = _erased(state, select)
        sharded = any(layout.needs_others(tree.payloads[node]) for layout, node in _candidates(tree))
    if not sharded:
        check()
        return saving.gather(tree, saving.erase_metadata(metadata)) if tree else saving.collect(state, select, metadata)
    exchange = Exchange(jobs.current())
    with exchange.telling():
        if not exchange.rank:
            check()
        return _share(tree or _erased(state, select), metadata, exchange)


def share_of(state: Any, select: Patterns | None, metadata: Mapping[Any, Any] | None, exchange: Exchange) -> Share:
    return _share(_erased(state, select), metadata, exchange)


def _erased(state: Any, select: Patterns | None) -> Tree:
    return selected(erase(state, _splitter), select)


def _candidates(tree: Tree) -> list[tuple[layouts.Layout, int]]:
    """The nodes of the libraries whose tensors may belong to several processes."""
    found = []
    for library in {origin.kind for origin in tree.schema if origin.core == TENSOR}.intersection(_GLOBAL):
        layout, own = layouts.of(library), (TENSOR, library)
        found += [(layout, node) for node in tree.where(lambda origin: origin[:2] == own)]  # noqa: B023
    return found


def _with_stand_ins(tree: Tree) -> Tree:
    types, payloads, added = tree.types.copy(), tree.payloads.copy(), dict[Type, int]()
    known: dict[Hashable, Held] = {}
    for layout, node in _candidates(tree):
        if layout.is_global(tensor := payloads[node]):
            if (identity := layout.identity(tensor)) not in known:
                known[identity] = layout.held(tensor)
                known[identity].library = tree.type(node).kind
            origin = tree.type(node)._replace(kind=libraries.DEFERRED)
            types[node], payloads[node] = added.setdefault(origin, len(tree.schema) + len(added)), known[identity]
    return Tree([*tree.schema, *added], types, payloads)


def _share(tree: Tree, metadata: Mapping[Any, Any] | None, exchange: Exchange) -> Share:
    whole = saving.gather(_with_stand_ins(tree), saving.erase_metadata(metadata))
    alone = Team.of([exchange.rank])
    share, numbers = Share(whole.tree, whole.metadata, [], [], [], [], exchange), dict[Hashable, int]()
    for number, tensor in enumerate(whole.sources):
        key: Hashable = tensor.dtype, tensor.shape
        if type(tensor) is Held:
            pieces = tensor.pieces if tensor.nbytes else []
            key = _Holding(tensor.dtype, tensor.shape, tensor.team, tuple(box for box, _ in pieces))
            share.sources.extend(values for _, values in pieces)
            share.owners.extend([number] * len(pieces))
        elif tensor.nbytes:
            share.sources.append(tensor)
            share.owners.append(number)
        if key not in numbers:
            numbers[key] = len(numbers)
            boxes = (regions.whole(tensor.shape),) * bool(tensor.nbytes)
            share.distinct.append(
                key if isinstance(key, _Holding) else _Holding(tensor.dtype, tensor.shape, alone, boxes)
            )
        share.holdings.append(numbers[key])
    return share
