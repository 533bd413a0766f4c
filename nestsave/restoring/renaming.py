"""Give a file's paths new names: by rules, by a function, and by closing gaps in positions."""

import collections
import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from nestsave.errors import MismatchError
from nestsave.restoring.options import Rename
from nestsave.text import plain
from nestsave.tree.names import ROOT, Names
from nestsave.tree.paths import suggest

POSITION = re.compile(r"0|[1-9][0-9]{0,17}")
_HINTS = 20_000


def renamed(paths: list[str], rename: Rename) -> list[str]:
    """The new name of each path. Steps are separated by slashes only, before and after."""
    if rename is None:
        return paths
    if not isinstance(rename, Mapping):
        results = list(map(rename, paths))
        for path, result in zip(paths, results):
            if not isinstance(result, str):
                raise TypeError(f"rename must return a path, but for {plain(path)} it returned {result!r}")
        return [result.replace(".", "/") for result in results]
    for rule, replacement in rename.items():
        try:
            pattern = _compiled(rule)
            changes = [pattern.subn(replacement, path) for path in paths]
        except (re.error, IndexError) as error:
            raise ValueError(f"the rename rule {rule!r}: {replacement!r} is invalid: {error}") from None
        if not any(count for _, count in changes):
            text = re.compile(rule).pattern
            hint = suggest(re.sub(r"[^\w/]", "", pattern.pattern), paths[:_HINTS])
            raise MismatchError(f"the rename rule {plain(text)} matches nothing; {hint}")
        paths = [path.replace(".", "/") for path, _ in changes]
    return paths


def _compiled(rule: Any) -> re.Pattern[str]:
    """No path holds a dot, so a rule that asks for one means the separator."""
    given = re.compile(rule)
    return re.compile(re.sub(r"\\.", lambda escape: escape[0].replace(r"\.", "/"), given.pattern), given.flags)


def renumbered(
    names: Names, saved: Iterable[int], saved_tensors: Iterable[int], target: Iterable[int], tensors: Iterable[int]
) -> dict[int, int]:
    """In each list, the file's positions that hold tensors take, in order, the target's positions that do.

    Gives the new name for each of `saved`. Positions that hold only other values are paired in the same way.
    """
    ours, our_tensors = _children(names, saved), _marked(names, saved_tensors)
    theirs, their_tensors = _children(names, target), _marked(names, tensors)
    new, pending = {ROOT: ROOT}, [ROOT]
    while pending:
        parent = pending.pop()
        steps: dict[int, str] = {}
        if any(child in our_tensors for child in _positions(names, ours[parent])):
            places = _positions(names, theirs[new[parent]])
            spare = map(str, itertools.count(int(names.steps[places[-1]]) + 1 if places else 0))
            for holds in (True, False):
                movers = [child for child in _positions(names, ours[parent]) if (child in our_tensors) == holds]
                free = [names.steps[child] for child in places if (child in their_tensors) == holds]
                steps.update(zip(movers, itertools.chain(free, spare)))
        for child in ours[parent]:
            new[child] = names.below(new[parent], steps.get(child, names.steps[child]))
        pending += ours[parent]
    return new


def _marked(names: Names, leaves: Iterable[int]) -> set[int]:
    marked = {ROOT}
    for name in leaves:
        names.mark_above(name, marked)
    return marked


def _children(names: Names, leaves: Iterable[int]) -> dict[int, list[int]]:
    children = collections.defaultdict(list)
    for name in _marked(names, leaves) - {ROOT}:
        children[names.parents[name]].append(name)
    return children


def _positions(names: Names, children: list[int]) -> list[int]:
    found = (child for child in children if POSITION.fullmatch(names.steps[child]))
    return sorted(found, key=lambda child: int(names.steps[child]))
