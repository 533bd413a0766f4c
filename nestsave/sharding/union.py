"""On rank 0: make one tree of the trees of all ranks."""

import collections
import functools
import itertools
from collections.abc import Hashable, Sequence
from operator import getitem
from typing import Any, NamedTuple

from nestsave import collector, limits
from nestsave.packing import pack
from nestsave.sharding.tilings import Holding, Tiling, Tilings
from nestsave.tensors import libraries
from nestsave.tree import tables
from nestsave.tree.nodes import BOX, LEAVES, MAP, OMITTED, PLAIN, SEQUENCE, TENSOR, Tree, Type, put, take
from nestsave.tree.optimizers import PARAMETER_PATHS
from nestsave.tree.paths import Paths
from nestsave.tree.per_rank import RANKS

# These cannot be built around a list of the ranks' values, so a difference anywhere in one makes all of it differ.
_INDIVISIBLE = ("masked", "sparse", "objects", "partial", "slice", "deque", "static")
Ranks = tuple[int, ...]  # those that have something at one path
Nodes = Sequence[int]  # what each of them has there


class _Rank(NamedTuple):
    paths: Paths  # one object for all ranks that have the same tree
    types: list[int]  # in the schema of the union
    payloads: list[Any]
    holdings: list[int]  # by tensor, like the next
    digests: list[bytes]


class Union:
    """The payload of a tensor node of `tree` is a position in `wholes`: a tiling, and its ranks' numbers for it."""

    def __init__(self, descriptions: list[Any]) -> None:
        self._schema, self._types, self._payloads = {PLAIN: 0}, list[int](), list[Any]()
        self._ranks = ranks = list[_Rank]()
        decoded: dict[tuple[bytes, bytes], tuple[Paths, list[int], list[Any]]] = {}
        for schema, nodes, _, holdings, digests in descriptions:
            if (schema, nodes) not in decoded:
                tree = tables.decode(schema, nodes, len(holdings))[0]
                numbers = [self._schema.setdefault(origin, len(self._schema)) for origin in tree.schema]
                decoded[schema, nodes] = Paths(tree), list(map(numbers.__getitem__, tree.types)), tree.payloads
            ranks.append(_Rank(*decoded[schema, nodes], holdings, digests))
        # Each field, for some ranks. With `map`, a path then costs little more for a thousand ranks than for one.
        self._columns = functools.cache(lambda some: list(zip(*map(ranks.__getitem__, some))))
        self._tilings = Tilings([list(map(Holding._make, distinct)) for _, _, distinct, _, _ in descriptions])
        self.wholes: dict[tuple[Tiling, tuple[int, ...]], int] = {}
        pending: list[tuple[Ranks, Nodes]] = [(tuple(range(len(ranks))), [0] * len(ranks))]
        with collector.paused():
            while pending:
                pending += reversed(self._visit(*pending.pop()))
        limits.check("the number of nodes", len(self._types), limits.NODES)
        self.tree = Tree(list(self._schema), self._types, self._payloads)

    def _tree(self, rank: int) -> Tree:
        return self._ranks[rank].paths.tree

    def _add(self, origin: Type, payload: Any) -> None:
        self._types.append(self._schema.setdefault(origin, len(self._schema)))
        self._payloads.append(payload)

    def _visit(self, ranks: Ranks, nodes: Nodes) -> list[tuple[Ranks, Nodes]]:
        """Add what some ranks have at one path, and give each child that remains to be added."""
        first, node, (finders, types, *_) = self._tree(ranks[0]), nodes[0], self._columns(ranks)
        origin = first.type(node)
        if origin.core == TENSOR and len(set(map(getitem, types, nodes))) == 1:
            numbered = self._numbered(ranks, nodes, same_form=origin.kind != libraries.PYTHON)
            if len(numbered) == 1:  # by far the most common case
                self._add(origin, numbered[0][0])
                return []
        distinct = dict.fromkeys(zip(finders, nodes))
        if _is_undisputed(ranks, list(distinct)):
            self._copy(ranks[0], node)
            return []
        outline = _outline(first, node)
        if outline is None or any(_outline(finder.tree, at) != outline for finder, at in distinct):
            self._add_whole(ranks, nodes)
            return []
        payload = first.payloads[node]
        children = {(finder, at): finder.tree.children(at) for finder, at in distinct}
        if origin.core != MAP or len({pack(finder.tree.payloads[at]) for finder, at in distinct}) == 1:
            self._add(origin, payload)
            return [(ranks, each) for each in zip(*map(children.__getitem__, zip(finders, nodes)))]
        members: dict[Hashable, dict[int, int]] = collections.defaultdict(dict)
        keys: dict[Hashable, Any] = {}
        for rank, finder, at in zip(ranks, finders, nodes):
            for step, child in zip(finder.tree.payloads[at], children[finder, at]):
                keys.setdefault(key := step if isinstance(step, str | int) else pack(step), step)
                members[key][rank] = child
        self._add(origin, list(keys.values()))
        return [(tuple(each), list(each.values())) for each in members.values()]

    def _copy(self, rank: int, root: int) -> None:
        own, tree = self._ranks[rank], self._tree(rank)
        nodes, payloads = tree.among(tree.tensors, root), own.payloads[root : tree.ends[root]]
        numbers = take(own.payloads, nodes)
        holdings, tilings, wholes = list(map(own.holdings.__getitem__, numbers)), dict[int, Tiling](), self.wholes
        for node, holding in zip(nodes, holdings):
            if holding not in tilings:
                where = functools.partial(self._where, {rank: node})
                ((tilings[holding], _),) = self._tilings.of((rank,), (holding,), [b""], False, where)
        found = [wholes.setdefault(key, len(wholes)) for key in zip(map(tilings.__getitem__, holdings), zip(numbers))]
        put(payloads, [node - root for node in nodes], found)
        self._types += own.types[root : tree.ends[root]]
        self._payloads += payloads

    def _add_whole(self, ranks: Ranks, nodes: Nodes) -> None:
        numbers = self._number_tensors(ranks, nodes)
        values = {}
        for rank, node in zip(ranks, nodes):
            tree = self._tree(rank)
            values[rank] = [
                (origin := tree.type(at), numbers[rank, at] if origin.core == TENSOR else tree.payloads[at])
                for at in range(node, tree.ends[node])
            ]
        # Equal encodings tell 0.0 from -0.0 and 1 from True, and find a NaN equal to itself.
        if len(set(map(pack, values.values()))) == 1:
            chosen = [values[ranks[0]]]
        else:
            self._add(RANKS, len(self._ranks))
            chosen = [values.get(rank, [(OMITTED, None)]) for rank in range(len(self._ranks))]
        for origin, payload in itertools.chain.from_iterable(chosen):
            self._add(origin, payload)

    def _number_tensors(self, ranks: Ranks, nodes: Nodes) -> dict[tuple[int, int], int]:
        """By rank and node, for all the tensors below these nodes."""
        by_path: dict[Hashable, list[tuple[int, int]]] = collections.defaultdict(list)
        for rank, node in zip(ranks, nodes):
            tree = self._tree(rank)
            for at in tree.among(tree.tensors, node):
                by_path[self._ranks[rank].paths.of(at, root=node)].append((rank, at))
        numbers: dict[tuple[int, int], int] = {}
        for path, found in by_path.items():
            # Inside a value that differs anyway, such as a sparse tensor, the parts may have any shapes.
            same_form = not path and any(self._tree(rank).type(at).kind != libraries.PYTHON for rank, at in found)
            for number, positions in self._numbered(*zip(*found), same_form=same_form):
                numbers |= dict.fromkeys(map(found.__getitem__, positions), number)
        return numbers

    def _numbered(self, ranks: Ranks, nodes: Nodes, *, same_form: bool) -> list[tuple[int, list[int]]]:
        """The distinct tensors at one path, each with positions in `ranks`."""
        _, _, payloads, holdings, digests = self._columns(ranks)
        numbers = list(map(getitem, payloads, nodes))
        found = self._tilings.of(
            ranks,
            tuple(map(getitem, holdings, numbers)),
            list(map(getitem, digests, numbers)),
            same_form,
            lambda rank: self._where(dict(zip(ranks, nodes)), rank),
        )
        # Paths that lead to the same tensors on the same ranks are tied.
        keys = ((tiling, tuple(map(numbers.__getitem__, positions))) for tiling, positions in found)
        return [(self.wholes.setdefault(key, len(self.wholes)), positions) for key, (_, positions) in zip(keys, found)]

    def _where(self, nodes: dict[int, int], rank: int) -> str:
        return self._ranks[rank].paths.describe(nodes[rank], "the state")


def _is_undisputed(ranks: Ranks, distinct: list[tuple[Paths, int]]) -> bool:
    """Whether there is nothing to merge: one rank alone has a subtree, or all have the same and it has no tensors."""
    (finder, node), *others = distinct
    return len(ranks) == 1 or not (others or finder.tree.has_any(finder.tree.tensors, node))


def _outline(tree: Tree, node: int) -> list[Any] | None:
    """What the ranks must agree on for a container to be merged child by child, or None if it never is."""
    outline: list[Any] = []
    for at in range(node, tree.content(node) + 1):
        origin = tree.type(at)
        is_value = origin.kind == "tuple" and not tree.has_any(tree.tensors, at)
        if origin.core in LEAVES or origin.kind in _INDIVISIBLE or is_value:
            return None
        outline += [origin, tree.payloads[at] if origin.core == SEQUENCE else None]
        if origin.core == BOX and origin.attributes == (PARAMETER_PATHS,):
            # The optimizers of two pipeline stages give the same numbers to different parameters.
            outline.append(tree.payloads[tree.children(at)[-1]])
    return outline
