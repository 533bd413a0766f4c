"""Values that differed between the ranks of a save, and the choice of one when they are loaded."""

import operator

from nestsave.errors import MismatchError
from nestsave.packing import parsing, require
from nestsave.tree.nodes import OMITTED, SEQUENCE, Tree, Type

RANKS = Type(SEQUENCE, "ranks")  # a child for each rank; `OMITTED` for one that had nothing there


def _nodes(tree: Tree) -> list[int]:
    nodes = tree.where(RANKS.__eq__) if RANKS in tree.schema else []
    with parsing("/nodes"):
        sizes = set(map(tree.arity, nodes))
        require(len(sizes) <= 1 and 0 not in sizes, "the values of the ranks differ in number")
    return nodes


def chosen(tree: Tree, from_rank: int | None, own_rank: int, job_size: int) -> int | None:
    """The rank whose values to load, if there is a choice and it can be made."""
    if from_rank is not None and (isinstance(from_rank, bool) or operator.index(from_rank) < 0):
        raise ValueError(f"from_rank must be a whole number from 0, not {from_rank!r}")
    if not (nodes := _nodes(tree)):
        return None
    size = tree.arity(nodes[0])
    if from_rank is None:
        return own_rank if job_size == size else None
    if from_rank >= size:
        raise MismatchError(f"from_rank={from_rank} does not exist: ranks 0 to {size - 1} saved this")
    return operator.index(from_rank)


def resolved(tree: Tree, rank: int | None) -> tuple[Tree, dict[int, int]]:
    """The tree with one rank's values (for None, the first that has one); and their nodes, with the count of ranks."""
    if not (nodes := _nodes(tree)):
        return tree, {}
    result, places, done = Tree(tree.schema, [], []), {}, 0

    def copy(start: int, stop: int) -> None:
        result.types.extend(tree.types[start:stop])
        result.payloads.extend(tree.payloads[start:stop])

    for node in nodes:
        with parsing("/nodes"):
            require(node >= done, "the values of the ranks are nested")
        children = tree.children(node)
        present = (child for child in children if tree.type(child) != OMITTED)
        child = next(present, children[0]) if rank is None else children[rank]
        copy(done, node)
        places[len(result.types)] = len(children)
        copy(child, tree.ends[child])
        done = tree.ends[node]
    copy(done, len(tree.types))
    return result, places
