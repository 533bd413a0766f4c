"""On rank 0: make one tree of the trees of all ranks, and find out which of their tensors are the same."""

import collections
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

from nestsave import limits
from nestsave.errors import MismatchError
from nestsave.packing import pack
from nestsave.sharding.per_rank import RANKS
from nestsave.store.index import Form
from nestsave.tensors import dtypes, libraries
from nestsave.text import listing, plain
from nestsave.tree import tables
from nestsave.tree.nodes import BOX, LEAVES, MAP, OMITTED, PLAIN, SEQUENCE, TENSOR, Tree, Type
from nestsave.tree.optimizers import PARAMETER_PATHS
from nestsave.tree.paths import Paths

# These cannot be built around a list of the ranks' values, so a difference anywhere in one makes all of it differ.
_INDIVISIBLE = ("masked", "sparse", "objects", "partial", "slice", "deque", "static")
Box = tuple[int, ...]  # the start and the stop on each axis


class Member(NamedTuple):
    rank: int
    node: int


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
        self._known: dict[tuple[tuple[int, int], ...], int] = {}
        self._schema, self._types, self._payloads = {PLAIN: 0}, list[int](), list[Any]()
        self.wholes: list[Whole] = []
        pending = [[Member(rank, 0) for rank in range(len(descriptions))]]
        while pending:
            pending += reversed(self._visit(pending.pop()))
        limits.check("the number of nodes", len(self._types), limits.NODES)
        self.tree = Tree(list(self._schema), self._types, self._payloads)

    def _add(self, origin: Type, payload: Any) -> None:
        self._types.append(self._schema.setdefault(origin, len(self._schema)))
        self._payloads.append(payload)

    def _visit(self, members: list[Member]) -> list[list[Member]]:
        """Add what some ranks have at one path, and give the members of each child that remains to be added."""
        first, node = self._trees[members[0].rank], members[0].node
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
                children[key].append(Member(rank, child))
        self._add(first.type(node), list(keys.values()) if first.type(node).core == MAP else first.payloads[node])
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
        first = values[members[0].rank]
        # Equal encodings tell 0.0 from -0.0 and 1 from True, and find a NaN equal to itself.
        is_lone_tensor, encoded = len(first) == 1 and first[0][0].core == TENSOR, pack(first)
        if all(value == first if is_lone_tensor else pack(value) == encoded for value in values.values()):
            chosen = [first]
        else:
            self._add(RANKS, len(self._trees))
            chosen = [values.get(rank, [(OMITTED, None)]) for rank in range(len(self._trees))]
        for origin, payload in itertools.chain.from_iterable(chosen):
            self._add(origin, payload)

    def _number_tensors(self, members: list[Member]) -> dict[tuple[int, int], int]:
        by_path: dict[Hashable, list[Member]] = collections.defaultdict(list)
        for rank, node in members:
            tree = self._trees[rank]
            for at in tree.among(tree.tensors, node):
                by_path[self._paths[rank].of(at, root=node) if at > node else ()].append(Member(rank, at))
        numbers: dict[tuple[int, int], int] = {}
        for path, holders in by_path.items():
            # Inside a value that differs anyway, such as a sparse tensor, the parts may have any shapes.
            if not path and any(self._trees[rank].type(at).kind != libraries.PYTHON for rank, at in holders):
                self._require_one_form(holders)
            for alike in self._alike(holders):
                numbers |= dict.fromkeys(alike, self._number(alike))
        return numbers

    def _entry(self, member: Member) -> list[Any]:
        """From `Share.description`: dtype, shape, team, and for each piece its number, box and digest."""
        return self._tensors[member.rank][self._trees[member.rank].payloads[member.node]]

    def _form(self, member: Member) -> Form:
        dtype, shape, *_ = self._entry(member)
        return Form(dtypes.decode(dtype), tuple(shape))

    def _where(self, member: Member) -> str:
        return self._paths[member.rank].describe(member.node, "the state")

    def _require_one_form(self, holders: list[Member]) -> None:
        form = self._entry(holders[0])[:2]
        if other := next((member for member in holders if self._entry(member)[:2] != form), None):
            found = (
                f"rank {member.rank} has {plain(dtypes.label(self._form(member).dtype))} {self._form(member).shape}"
                for member in (holders[0], other)
            )
            raise MismatchError(
                f"the ranks disagree on {self._where(other)}: {', and '.join(found)}."
                " If these are different tensors, give each a key of its own."
            )

    def _alike(self, holders: list[Member]) -> Iterator[list[Member]]:
        """The members that have one tensor between them, with those of any other team that has the same values."""
        teams = collections.defaultdict(list)
        for member in holders:
            teams[self._entry(member)[2]].append(member)
        if len(teams) == 1:
            return iter([holders])
        copies: dict[Hashable, list[Member]] = collections.defaultdict(list)
        for team in teams.values():
            pieces = frozenset((*box, digest) for member in team for _, box, digest in self._entry(member)[3])
            copies[self._form(team[0]), pieces] += team
        return iter(copies.values())

    def _number(self, members: list[Member]) -> int:
        """Paths that lead to the same tensors on the same ranks are tied."""
        key = tuple((rank, self._trees[rank].payloads[node]) for rank, node in members)
        if key not in self._known:
            self._require_one_form(members)
            cells = collections.defaultdict(list)
            for member in members:
                for piece, box, _ in self._entry(member)[3]:
                    cells[tuple(box)].append((member.rank, piece))
            self._known[key] = len(self.wholes)
            self.wholes.append(self._whole(members, cells))
        return self._known[key]

    def _whole(self, members: list[Member], cells: dict[Box, list[tuple[int, int]]]) -> Whole:
        form = self._form(members[0])
        axes = [sorted({box[2 * axis : 2 * axis + 2] for box in cells}) for axis in range(len(form.shape))]
        counts = list(map(len, axes))
        is_grid = len(cells) == math.prod(counts) and all(
            [start for start, _ in cuts] + [length] == [0] + [stop for _, stop in cuts]
            for cuts, length in zip(axes, form.shape)
        )
        if form.nbytes and not is_grid:
            held = sum(math.prod(stop - start for start, stop in zip(box[::2], box[1::2])) for box in cells)
            raise MismatchError(
                f"the pieces do not cover {self._where(members[0])} exactly: it has {math.prod(form.shape):,} elements,"
                f" and those of rank {listing([str(rank) for rank, _ in members])} have {held:,}."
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
