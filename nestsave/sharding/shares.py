"""What one rank has of a state, and how it describes that to rank 0."""

import collections
import functools
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

from xxhash import xxh3_128

from nestsave import jobs, saving
from nestsave.errors import UnsupportedTypeError
from nestsave.saving import Contents
from nestsave.sharding import layouts
from nestsave.sharding.exchange import Exchange
from nestsave.sharding.layouts import Held, Team
from nestsave.store.index import Form
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, thread_count
from nestsave.tensors import dtypes, libraries, regions, source, staging
from nestsave.tensors.dtypes import Array
from nestsave.tensors.regions import Region
from nestsave.tensors.source import Deferred, Source
from nestsave.tree import classes, registry, split, tables
from nestsave.tree.erase import erase
from nestsave.tree.nodes import TENSOR, Parts, Tree, Type
from nestsave.tree.select import Patterns
from nestsave.tree.select import select as selected

_GLOBAL = ("torch", "jax")


class Piece(NamedTuple):
    tensor: int
    box: Region


@dataclass(frozen=True)
class Share(Contents):
    """The payload of a tensor node is a position in `forms` and `teams`. Each source holds one of `pieces`."""

    forms: list[Form]
    teams: list[Team]
    pieces: list[Piece]
    exchange: Exchange

    @cached_property
    def _nodes(self) -> dict[int, list[int]]:
        nodes = collections.defaultdict(list)
        for node in self.tree.tensors:
            nodes[self.tree.payloads[node]].append(node)
        return nodes

    def nodes(self, tensor: int) -> list[int]:
        return self._nodes[self.pieces[tensor].tensor]

    def description(self, threads: int | None) -> list[Any]:
        """Everything but the tensors' values. A digest stands for values that another team may have too."""
        digests = self._digests(threads)
        tensors: list[Any] = [
            [self._dtype(number), list(form.shape), bytes(team), []]
            for number, (form, team) in enumerate(zip(self.forms, self.teams))
        ]
        for number, (tensor, box) in enumerate(self.pieces):
            tensors[tensor][3].append(
                [number, [edge for axis in box for edge in (axis.start, axis.stop)], digests[number]]
            )
        return [*tables.encode(self.tree, saving.erase_metadata(None)), tensors]

    def _dtype(self, tensor: int) -> Any:
        try:
            return dtypes.encode(self.forms[tensor].dtype)
        except UnsupportedTypeError as error:
            where = self._finder.describe(self._nodes[tensor][0], "the state")
            raise UnsupportedTypeError(f"cannot save {where}: {error}") from None

    def _digests(self, threads: int | None) -> list[bytes]:
        digests, scratch = [b""] * len(self.pieces), Scratch()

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

        doubtful = [at for at, piece in enumerate(self.pieces) if self.teams[piece.tensor].size < self.exchange.size]
        with staging.session():
            Crew(doubtful, thread_count(threads, least=1)).run(compute)
        return digests

    def assigned(self, tasks: list[list[int]]) -> Self:
        """Only some pieces, each given as its number and maybe a range of its first axis."""
        sources = [_Rows(self.sources[number], *rows) if rows else self.sources[number] for number, *rows in tasks]
        return replace(self, sources=sources, pieces=[self.pieces[number] for number, *_ in tasks])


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
    share = Share(whole.tree, whole.metadata, [], [], [], [], exchange)
    for number, tensor in enumerate(whole.sources):
        team, pieces = (
            (tensor.team, tensor.pieces)
            if isinstance(tensor, Held)
            else (alone, [(regions.whole(tensor.shape), tensor)])
        )
        share.forms.append(Form(dtypes.carried(tensor.dtype), tensor.shape))
        share.teams.append(team)
        for box, values in pieces if tensor.nbytes else ():
            share.pieces.append(Piece(number, box))
            share.sources.append(values)
    return share
