"""Move the parts of an erased tree: split dotted names into levels, keep only tensors, and give paths new names."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from nestsave.errors import MismatchError
from nestsave.tensors import libraries
from nestsave.text import plain
from nestsave.tree import paths, values
from nestsave.tree.nodes import BOX, DICT, MAP, OMITTED, RECORD, SEQUENCE, TENSOR, Parts, Tree
from nestsave.tree.paths import Paths


def rebuilt(tree: Tree, root: Any, expand: Callable[[Any], Parts | int]) -> Tree:
    """A new tree. For an item, `expand` gives a node whose subtree to copy, or new parts with items as children."""
    schema, numbers = list(tree.schema), {origin: number for number, origin in reversed(list(enumerate(tree.schema)))}
    types: list[int] = []
    payloads: list[Any] = []
    pending = [root]
    while pending:
        found = expand(pending.pop())
        if isinstance(found, int):
            types += tree.types[found : tree.ends[found]]
            payloads += tree.payloads[found : tree.ends[found]]
            continue
        if numbers.setdefault(found.type, len(schema)) == len(schema):
            schema.append(found.type)
        types.append(numbers[found.type])
        payloads.append(found.payload)
        pending += reversed(list(found.children or ()))
    return Tree(schema, types, payloads)


def only_tensors(tree: Tree) -> Tree:
    """As with `select`, other values are dropped from mappings and are None elsewhere."""
    arrays = tree.where(lambda origin: origin.core == TENSOR and origin.kind != libraries.PYTHON)
    if not arrays:
        raise MismatchError("tensors_only leaves nothing, since there is no tensor")

    def expand(item: Any) -> Parts | int:
        if isinstance(item, _Verbatim):
            return item.node
        origin, payload, children = tree.type(item), tree.payloads[item], tree.children(item)
        if not tree.has_any(arrays, item):
            return Parts(OMITTED)
        if origin.core == TENSOR or origin.kind in ("sparse", "masked"):
            return item
        if origin.core == MAP:
            kept = [pair for pair in zip(payload, children) if tree.has_any(arrays, pair[1])]
            return Parts(origin, [key for key, _ in kept], [child for _, child in kept])
        if origin.core == BOX:
            return Parts(origin, payload, [children[0], *map(_Verbatim, children[1:])])
        return Parts(origin, payload, children)

    return rebuilt(tree, 0, expand)


@dataclass(frozen=True)
class _Verbatim:
    node: int


def nested(tree: Tree) -> Tree:
    """Each dotted key becomes levels of dicts. Beside a key `a`, the key `a.b` has no level to go in, and stays."""

    def expand(item: Any) -> Parts | int:
        if isinstance(item, _Verbatim):
            return item.node
        if isinstance(item, list):
            return _level(Parts(DICT), item)
        origin, payload, children = tree.type(item), tree.payloads[item], tree.children(item)
        if origin.core == MAP:
            split = (key.split(".") if type(key) is str and "" not in key.split(".") else [key] for key in payload)
            return _level(Parts(origin), [(steps, 0, child) for steps, child in zip(split, children)])
        if origin.core == BOX:  # what describes a container, such as torch's `_metadata`, keeps its keys
            return Parts(origin, payload, [children[0], *map(_Verbatim, children[1:])])
        return Parts(origin, payload, children) if children else item

    return rebuilt(tree, 0, expand)


def _level(empty: Parts, entries: list[tuple[list[Any], int, int]]) -> Parts:
    """One dict, from entries that are the steps of a key, how many of them are behind, and a node."""
    ending = {steps[at] for steps, at, _ in entries if at == len(steps) - 1 and type(steps[at]) is str}
    keys: list[Any] = []
    children: list[Any] = []
    groups: dict[str, list[Any]] = {}
    for steps, at, node in entries:
        if at == len(steps) - 1 or steps[at] in ending:
            keys.append(steps[at] if at == len(steps) - 1 else ".".join(steps[at:]))
            children.append(node)
            continue
        if steps[at] not in groups:
            keys.append(steps[at])
            children.append(groups.setdefault(steps[at], []))
        groups[steps[at]].append((steps, at + 1, node))
    return Parts(empty.type, keys, children)


@dataclass(eq=False)
class _Place:
    """A path of the renamed tree. `node` is the leaf that goes there, or the container that its members came from."""

    first: list[str]  # the old path of the first leaf to arrive
    node: int | None = None
    members: dict[Any, "_Place"] = field(default_factory=dict)


def renamed(tree: Tree, rename: Callable[[list[str]], list[str]]) -> Tree:
    """`rename` maps all paths at once, with slashes in the place of dots, as `load` shows them to its rules.

    A container keeps its type if it keeps its members' names, or if it is a mapping or a plain record.
    """
    finder = Paths(tree)
    trail: list[str] = []
    leaves: list[tuple[list[str], int]] = []
    parents: dict[int, int] = {}
    pending = [(0, 0, *entry) for entry in reversed(_members(finder, 0))]
    while pending:
        parent, depth, step, node = pending.pop()
        trail[depth:], parents[node] = [paths.text(step)], parent
        if found := _members(finder, node):
            pending += [(node, depth + 1, *entry) for entry in reversed(found)]
        else:
            leaves.append((trail.copy(), node))
    old = ["/".join(steps).replace(".", "/") for steps, _ in leaves]
    new = rename(old)
    if new == old:
        return tree

    places = [root := _Place([])]
    way, previous = [root], list[str]()  # the places along the last new path, and its steps
    # What `select` left out only holds a position, so it gives way to anything that is renamed to there.
    wanted = {path for path, (_, node) in zip(new, leaves) if tree.type(node) != OMITTED}
    for (steps, node), before, after in zip(leaves, old, new):
        if tree.type(node) == OMITTED and after in wanted:
            continue
        moved = _steps(steps, before, after)
        del way[_known_start(moved, previous) + 1 :]
        for step in moved[len(way) - 1 :]:
            members = way[-1].members
            if step not in members:
                places.append(members.setdefault(step, _Place(steps)))
            elif len(way) == len(moved) or members[step].node is not None:
                first, second, both = map(plain, map("/".join, (members[step].first, steps, moved[: len(way)])))
                raise MismatchError(f"rename sends both {first} and {second} to {both}")
            way.append(members[step])
        way[-1].node, previous = node, moved
    for place in reversed(places):
        if place.members:
            origins = {parents.get(-1 if inner.node is None else inner.node) for inner in place.members.values()}
            place.node = origins.pop() if len(origins) == 1 else None

    def expand(item: Any) -> Parts | int:
        if isinstance(item, _Verbatim):
            return item.node
        return _container(finder, item) if item.members else item.node

    return rebuilt(tree, root, expand)


def _known_start(steps: list[str], previous: list[str]) -> int:
    """Some of the containers that two paths share. Neighbours share nearly all, so the search starts from the end."""
    count, back = max(min(len(steps), len(previous)) - 1, 0), 1
    while steps[:count] != previous[:count]:
        count, back = max(count - back, 0), 2 * back
    return count


def _members(finder: Paths, node: int) -> list[tuple[Any, int]]:
    """What only describes a box is not renamed, and stays for as long as the box does."""
    own = finder.entries(node, details=False)
    return own + [
        entry for entry in finder.entries(node)[len(own) :] if finder.tree.has_any(finder.tree.tensors, entry[1])
    ]


def _steps(texts: list[str], before: str, after: str) -> list[str]:
    """The steps of a new path, as text. A name that had dots keeps dots."""
    if before == after:
        return texts
    if not all(parts := after.split("/")):
        raise MismatchError(f"rename gives {plain('/'.join(texts))} the path {plain(after)!r}, which has an empty step")
    if "." not in texts[-1]:
        return parts
    rest, kept = after, list[str]()
    while len(kept) < len(texts) - 1 and rest.startswith(head := texts[len(kept)].replace(".", "/") + "/"):
        kept.append(texts[len(kept)])
        rest = rest.removeprefix(head)
    own = texts[-1].split(".")
    if len(kept) < len(texts) - 1 and parts[-len(own) :] == own:
        return [*parts[: -len(own)], texts[-1]]
    return [*kept, rest.replace("/", ".")]


def _container(finder: Paths, place: _Place) -> Parts:
    tree, names, members = finder.tree, list(place.members), list(place.members.values())
    if place.node is None:
        return Parts(DICT, names, members)
    origin, payload = tree.type(place.node), tree.payloads[place.node]
    steps = {paths.text(step): step for step, _ in finder.entries(place.node, details=False)}
    if origin.core == BOX:
        inner = _Place(place.first, place.node + 1, place.members)
        if steps.keys() != set(names) or len(_members(finder, place.node)) > len(steps):
            return _container(finder, inner)
        return Parts(origin, payload, [inner, *map(_Verbatim, tree.children(place.node)[1:])])
    if origin.core == MAP:
        return Parts(origin, values.encode_keys([steps.get(name, name) for name in names]), members)
    order = list(map(str, range(len(names)))) if origin.core == SEQUENCE else list(steps)
    if set(order) == set(names):
        return Parts(origin, len(names) if origin.core == SEQUENCE else payload, [*map(place.members.get, order)])
    if origin.core == RECORD and origin.kind == "record":
        return Parts(origin._replace(fields=tuple(names), attributes=()), None, members)
    return Parts(DICT, names, members)
