"""On rank 0: make one tree of the trees of all ranks, and find out which of their tensors are the same."""

import collections
import itertools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from nestsave import limits
from nestsave.errors import MismatchError
from nestsave.packing import pack
from nestsave.store.index import Form
from nestsave.tensors import dtypes, libraries
from nestsave.text import listing, plain
from nestsave.tree import tables
from nestsave.tree.nodes import BOX, LEAVES, MAP, OMITTED, PLAIN, SEQUENCE, TENSOR, Tree, Type
from nestsave.tree.optimizers import PARAMETER_PATHS
from nestsave.tree.paths import Paths
from nestsave.tree.per_rank import RANKS

# These cannot be built around a list of the ranks' values, so a difference anywhere in one makes all of it differ.
_INDIVISIBLE = ("masked", "sparse", "objects", "partial", "slice", "deque", "static")
Member = tuple[int, int]  # a rank, and a node of its tree
Box = tuple[int, ...]  # the start and the stop on each axis


class Holder(NamedTuple):
    """A tensor of one rank, with the fields that `Share.description` gives it."""

    rank: int
    node: int
    number: int
    dtype: Any
    shape: list[int]
    team: bytes
    pieces: list[Any]  # the number, the box and the digest of each

    @property
    def form(self) -> Form:
        return Form(dtypes.decode(self.dtype), tuple(self.shape))


class Whole(NamedTuple):
    """One tensor of the checkpoint."""

    form: Form
    cells: dict[Box, list[tuple[int, int]]]  # in C order: each rank that has the box, and its number for that piece
    counts: list[int]  # of cells along each axis


class Union:
    """The payload of a tensor node of `tree` is a position in `wholes`."""

    def __init__(self, descriptions: list[Any]) -> None:
        decoded: dict[tuple[bytes, bytes], Paths] = {}
        for schema, nodes, tensors in descriptions:
            if (schema, nodes) not in decoded:
                decoded[schema, nodes] = Paths(tables.decode(schema, nodes, len(tensors))[0])
        self._paths = [decoded[schema, nodes] for schema, nodes, _ in descriptions]
        self._trees = [finder.tree for finder in self._paths]
        self._tensors = [tensors for _, _, tensors in descriptions]
        self._known: dict[tuple[int, ...], int] = {}
        self._schema, self._types, self._payloads = {PLAIN: 0}, list[int](), list[Any]()
        self.wholes: list[Whole] = []
        pending = [[(rank, 0) for rank in range(len(descriptions))]]
        while pending:
            pending += reversed(self._visit(pending.pop()))
        limits.check("the number of nodes", len(self._types), limits.NODES)
        self.tree = Tree(list(self._schema), self._types, self._payloads)

    def _add(self, origin: Type, payload: Any) -> None:
        self._types.append(self._schema.setdefault(origin, len(self._schema)))
        self._payloads.append(payload)

    def _visit(self, members: list[Member]) -> list[list[Member]]:
        """Add what some ranks have at one path, and give the members of each child that remains to be added."""
        first, node = self._trees[members[0][0]], members[0][1]
        origin = first.type(node)
        if origin.core == TENSOR and all(self._trees[rank].type(at) == origin for rank, at in members):
            numbered = self._numbered(members, same_form=origin.kind != libraries.PYTHON)
            if len(numbered) == 1:  # by far the most common case
                self._add(origin, numbered[0][0])
                return []
        outline = _outline(first, node)
        if outline is None or any(_outline(self._trees[rank], at) != outline for rank, at in members):
            self._add_whole(members)
            return []
        children: dict[Hashable, list[Member]] = collections.defaultdict(list)
        keys: dict[Hashable, Any] = {}
        for rank, at in members:
            tree = self._trees[rank]
            steps = tree.payloads[at] if tree.type(at).core == MAP else itertools.count()
            for step, child in zip(steps, tree.children(at)):
                keys.setdefault(key := step if isinstance(step, str | int) else pack(step), step)
                children[key].append((rank, child))
        self._add(origin, list(keys.values()) if origin.core == MAP else first.payloads[node])
        return list(children.values())

    def _add_whole(self, members: list[Member]) -> None:
        numbers = self._number_tensors(members)
        values = {}
        for rank, node in members:
            tree = self._trees[rank]
            values[rank] = [
                (origin := tree.type(at), numbers[rank, at] if origin.core == TENSOR else tree.payloads[at])
                for at in range(node, tree.ends[node])
            ]
        first = values[members[0][0]]
        # Equal encodings tell 0.0 from -0.0 and 1 from True, and find a NaN equal to itself.
        if len(set(map(pack, values.values()))) == 1:
            chosen = [first]
        else:
            self._add(RANKS, len(self._trees))
            chosen = [values.get(rank, [(OMITTED, None)]) for rank in range(len(self._trees))]
        for origin, payload in itertools.chain.from_iterable(chosen):
            self._add(origin, payload)

    def _number_tensors(self, members: list[Member]) -> dict[Member, int]:
        by_path: dict[Hashable, list[Member]] = collections.defaultdict(list)
        for rank, node in members:
            tree = self._trees[rank]
            for at in tree.among(tree.tensors, node):
                by_path[self._paths[rank].of(at, root=node)].append((rank, at))
        numbers: dict[Member, int] = {}
        for path, found in by_path.items():
            # Inside a value that differs anyway, such as a sparse tensor, the parts may have any shapes.
            same_form = not path and any(self._trees[rank].type(at).kind != libraries.PYTHON for rank, at in found)
            for number, holders in self._numbered(found, same_form=same_form):
                numbers |= {(holder.rank, holder.node): number for holder in holders}
        return numbers

    def _numbered(self, members: list[Member], *, same_form: bool) -> list[tuple[int, list[Holder]]]:
        """The distinct tensors at one path. Each is what a team has between them, or several teams have alike."""
        teams: dict[Hashable, list[Holder]] = collections.defaultdict(list)
        for rank, node in members:
            number = self._trees[rank].payloads[node]
            holder = Holder._make((rank, node, number, *self._tensors[rank][number]))
            teams[holder.team].append(holder)
        for holders in [list(itertools.chain(*teams.values()))] if same_form else teams.values():
            self._require_one_form(holders)
        if len(teams) > 1:
            apart, teams = teams, collections.defaultdict(list)
            for team in apart.values():
                pieces = frozenset((*box, digest) for holder in team for _, box, digest in holder.pieces)
                teams[str(team[0].dtype), *team[0].shape, pieces] += team
        return [(self._number(holders), holders) for holders in teams.values()]

    def _where(self, holder: Holder) -> str:
        return self._paths[holder.rank].describe(holder.node, "the state")

    def _require_one_form(self, holders: list[Holder]) -> None:
        first = holders[0]
        if other := next((each for each in holders if each.dtype != first.dtype or each.shape != first.shape), None):
            found = (f"rank {h.rank} has {plain(dtypes.label(h.form.dtype))} {h.form.shape}" for h in (first, other))
            raise MismatchError(
                f"the ranks disagree on {self._where(other)}: {', and '.join(found)}."
                " If these are different tensors, give each a key of its own."
            )

    def _number(self, holders: list[Holder]) -> int:
        """Paths that lead to the same tensors on the same ranks are tied."""
        key = (*(holder.rank for holder in holders), *(holder.number for holder in holders))
        if key not in self._known:
            self._known[key] = len(self.wholes)
            self.wholes.append(self._whole(holders))
        return self._known[key]

    def _whole(self, holders: list[Holder]) -> Whole:
        form, cells = holders[0].form, collections.defaultdict(list)
        for holder in holders:
            for piece, edges, _ in holder.pieces:
                cells[tuple(edges)].append((holder.rank, piece))
        axes = [sorted({box[2 * axis : 2 * axis + 2] for box in cells}) for axis in range(len(form.shape))]
        counts = list(map(len, axes))
        is_grid = len(cells) == math.prod(counts) and all(
            [start for start, _ in cuts] + [length] == [0] + [stop for _, stop in cuts]
            for cuts, length in zip(axes, form.shape)
        )
        if form.nbytes and not is_grid:
            held = sum(math.prod(stop - start for start, stop in zip(box[::2], box[1::2])) for box in cells)
            raise MismatchError(
                f"the pieces do not cover {self._where(holders[0])} exactly: it has {math.prod(form.shape):,} elements,"
                f" and those of rank {listing([str(holder.rank) for holder in holders])} have {held:,}."
                " Every rank of its mesh must save it, at the same path and with the same placements."
            )
        return Whole(form, dict(sorted(cells.items())), counts)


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
