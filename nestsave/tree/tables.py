"""Trees to and from the bytes of /schema and /nodes, with validation. Code past this module trusts a tree's shape."""

import itertools
from typing import Any

import numpy as np

from nestsave import collector, limits
from nestsave.packing import pack, pack_in_runs, parsing, require, unpack
from nestsave.tree.nodes import BOX, CORES, MAP, PLAIN, RECORD, REFUSED, SCALARS, SEQUENCE, Tree, Type, take

_RECURSIVE = ("deque", "defaultdict", "objects", "slice")


def encode(state: Tree, metadata: Tree) -> tuple[bytes, bytes]:
    """The schema of the types in use, and the nodes of both trees."""
    numbers = {PLAIN: 0}
    nodes = {}
    for name, tree in (("state", state), ("metadata", metadata)):
        _check_recursive_depth(tree)
        counts = np.bincount(tree.type_column).tolist()
        renumbered = [count and numbers.setdefault(origin, len(numbers)) for origin, count in zip(tree.schema, counts)]
        nodes[name] = [np.array(renumbered, np.uint32).take(tree.type_column), tree.payloads]
    schema, parts, size = pack(list(numbers)), [], 0
    limits.check("the size of /schema", len(schema), limits.TABLE_BYTES)
    for part in pack_in_runs(nodes, 2):
        parts.append(part)
        size += len(part)
        limits.check_running("the size of /nodes (keys, metadata and values but tensors)", size, limits.TABLE_BYTES)
    return schema, b"".join(parts)


def decode(schema_bytes: Any, nodes_bytes: Any, tensor_count: int) -> tuple[Tree, Tree]:
    with parsing("/schema"):
        schema = [_type(*entry) for entry in unpack(schema_bytes)]
        require(schema[0] == PLAIN, "the first type is not the plain value")
    with parsing("/nodes"), collector.paused():
        nodes = unpack(nodes_bytes)
        state, metadata = Tree(schema, *nodes["state"]), Tree(schema, *nodes["metadata"])
        _check(state, tensor_count)
        if (metadata.types[1:], metadata.payloads) != ([], [[]]) or type(metadata.types[0]) is not int:
            _check(metadata, 0)
        require(schema[metadata.type_column[0]].core == MAP, "the metadata is not a map")
    return state, metadata


def _type(core: str, kind: str, name: str, fields: list[str], attributes: list[str]) -> Type:
    require(core in CORES and kind != REFUSED.kind, "a type has an unknown core")
    require(type(fields) is type(attributes) is list, "a type's names are not arrays")
    names = [*fields, *attributes]
    require(all(type(text) is str for text in (kind, name, *names)), "a type has a name that is not a string")
    require(not names or core in (RECORD, BOX), "a type has fields that its core does not allow")
    require(fields or core != BOX, "a box has no content")
    require(len(set(fields)) == len(fields) and len(set(attributes)) == len(attributes), "a field is repeated")
    return Type(core, kind, name, tuple(fields), tuple(attributes))


def _check(tree: Tree, tensor_count: int) -> None:
    types, payloads = tree.types, tree.payloads
    require(type(types) is type(payloads) is list and len(types) == len(payloads) > 0, "the columns differ in length")
    require(set(map(type, types)) == {int} and tree.type_column.max() < len(tree.schema), "a node has no known type")

    plain = itertools.compress(payloads, (tree.type_column == 0).tobytes())
    require(SCALARS.issuperset(map(type, plain)), "a plain value is not a scalar")
    if numbers := take(payloads, tree.tensors):
        known = set(map(type, numbers)) == {int} and min(numbers) >= 0 and max(numbers) < tensor_count
        require(known, "a node names a tensor that the index lacks")
    for core, payload_type in ((SEQUENCE, int), (MAP, list)):
        found = map(payloads.__getitem__, tree.where(lambda entry: entry.core == core))  # noqa: B023
        require({payload_type}.issuperset(map(type, found)), f"a {core} has the wrong payload")
    keys = itertools.chain.from_iterable(take(payloads, tree.where(lambda entry: entry.core == MAP)))
    require(SCALARS.union([list]).issuperset(map(type, keys)), "a key is neither a plain value nor an array")

    require(tree.arities.min() >= 0 and tree.arities.max() < len(types), "a count of children is impossible")
    awaited = 1 + np.cumsum(tree.arities - 1)
    require(awaited[-1] == 0 and (awaited[:-1] > 0).all(), "the nodes do not make one tree")
    _check_depth("the depth of the tree", tree, tree.containers, limits.DEPTH)
    _check_recursive_depth(tree)


def _check_recursive_depth(tree: Tree) -> None:
    if any(origin.kind in _RECURSIVE for origin in tree.schema):
        nodes = tree.where(lambda origin: origin.kind in _RECURSIVE)
        _check_depth(
            "the nesting of deques, defaultdicts, slices and object arrays", tree, nodes, limits.RECURSIVE_DEPTH
        )


def _check_depth(what: str, tree: Tree, nodes: list[int], limit: int) -> None:
    if len(nodes) > limit:
        depth = np.zeros(len(tree.types) + 1, np.int64)
        depth[nodes] = 1
        np.subtract.at(depth, take(tree.ends, nodes), 1)
        limits.check(what, int(depth.cumsum().max()), limit)
