"""Keep the parts of a tree whose paths match patterns."""

import collections
import functools
import itertools
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

from nestsave.errors import MismatchError
from nestsave.text import plain
from nestsave.tree import paths
from nestsave.tree.nodes import BOX, MAP, OMITTED, RECORD, REFUSED, STATIC, Tree, Type
from nestsave.tree.paths import NO_STEP, Paths

Patterns = str | Iterable[str]
# These cannot be rebuilt from some of their parts, so a partial selection gives the parts.
_INDIVISIBLE = ("registered", "masked", "sparse", "objects", "partial")
_HINTS = 20_000
_STATES = 4096  # that are remembered


class _State(dict[str, "_State"]):
    """The positions that some letters have led to, as bits; and the state after each letter that has come next."""

    def __init__(self, bits: int, matcher: "_Matcher") -> None:
        self.bits, self._matcher = bits, matcher

    def __missing__(self, letter: str) -> "_State":
        return self._matcher.read(self, letter)


class _Matcher:
    """All patterns as one automaton with a bit for each position, so that no path is ever built or read twice."""

    def __init__(self, patterns: list[str]) -> None:
        self._letters: dict[str, int] = {}
        self._stars = self._deep_stars = self._skips = start = bit = 0
        self.ends: list[int] = []
        for pattern in patterns:
            start |= 1 << bit
            # Each step is read with a slash before it. A step that is only "**" may also match no step at all.
            for token in re.findall(r"/\*\*+(?=/)|\*\*+|.", "/" + pattern.removeprefix("!").strip("/"), re.DOTALL):
                if token.startswith("/*"):
                    self._skips |= 1 << bit
                    self._letters["/"] = self._letters.get("/", 0) | 1 << bit
                    bit += 1
                if token.endswith("*"):
                    self._stars |= 1 << bit
                    self._deep_stars |= (len(token) > 1) << bit
                else:
                    self._letters[token] = self._letters.get(token, 0) | 1 << bit
                bit += 1
            self.ends.append(1 << bit)
            bit += 1
        self.start = _State(self._close(start), self)
        self._all_ends = sum(self.ends)
        self._states: dict[int, _State] = {}

    def _close(self, state: int) -> int:
        while (more := state | (state & self._stars) << 1 | (state & self._skips) << 2) != state:
            state = more
        return state

    def read(self, state: _State, letter: str) -> _State:
        stay = state.bits & (self._deep_stars if letter == "/" else self._stars)
        bits = self._close(stay | (state.bits & self._letters.get(letter, 0)) << 1)
        if bits not in self._states:
            if len(self._states) == _STATES:
                return _State(bits, self)
            self._states[bits] = _State(bits, self)
        return state.setdefault(letter, self._states[bits])

    def step(self, state: _State, step: str) -> tuple[_State, int]:
        """The state after one more step, and the patterns that end at it (or at a slash inside its key)."""
        matched = 0
        for part in step.split("/") if state.bits else ():
            state = functools.reduce(operator.getitem, part, state["/"])
            matched |= state.bits & self._all_ends
        return state, matched


def select(tree: Tree, patterns: Patterns | None) -> Tree:
    """A pattern that matches a container matches all inside it. An exclusion wins over any inclusion."""
    if patterns is None:
        return tree
    patterns = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    if not patterns or not all(isinstance(pattern, str) for pattern in patterns):
        raise ValueError(f"select must be a pattern or a list of patterns, not {patterns!r}")
    wanted = _wanted(tree, patterns)
    kept, details_of = wanted.copy(), functools.partial(_details, tree, set(tree.where(STATIC.__eq__)))
    for node in reversed(tree.containers):
        if children := tree.children(node):
            details = details_of(node, children)
            members = [child for child in children if child not in details] if details else children
            kept[node] = any(map(kept.__getitem__, members)) if members else wanted[node]
    if not any(kept):
        raise MismatchError(f"select={patterns!r} leaves nothing")
    return _pruned(tree, kept, details_of)


def _wanted(tree: Tree, patterns: list[str]) -> list[bool]:
    # A list of thousands of exact paths would make the automaton as wide, so those are looked up instead.
    exact = {pattern: "/" + pattern.removeprefix("!").strip("/") for pattern in patterns if "*" not in pattern}
    wild = [pattern for pattern in dict.fromkeys(patterns) if pattern not in exact]
    matcher, finder, longest = _Matcher(wild), Paths(tree), max(map(len, exact.values()), default=0)
    # Bits 0 and 1 of a match are for an exact path that includes, and one that excludes.
    ends = {pattern: end << 2 for pattern, end in zip(wild, matcher.ends)}
    bits: dict[str, int] = collections.defaultdict(int)
    for pattern, path in exact.items():
        bits[path] |= 1 << pattern.startswith("!")
    count, reached = len(tree.types), set()
    states, matches, trails = [matcher.start] * count, [0] * count, [""] * count
    for node in tree.containers:
        for step, child in zip(finder.steps(node), tree.children(node)):
            state, matched, trail = states[node], 0, trails[node]
            if step is not NO_STEP:
                state, matched = matcher.step(state, text := paths.text(step))
                matched <<= 2
                for part in text.split("/") if exact and len(trail) <= longest else ():
                    if (trail := f"{trail}/{part}") in bits:
                        matched |= bits[trail]
                        reached.add(trail)
            states[child], matches[child], trails[child] = state, matches[node] | matched, trail
    used = functools.reduce(int.__or__, set(matches))
    for pattern in patterns:
        if not (exact[pattern] in reached if pattern in exact else used & ends[pattern]):
            raise MismatchError(f"select={plain(pattern)!r} matches nothing; {_near_misses(finder, pattern)}")
    excluding = 2 + sum(end for pattern, end in ends.items() if pattern.startswith("!"))
    everything = all(pattern.startswith("!") for pattern in patterns)
    verdicts = {matched: not matched & excluding and bool(matched or everything) for matched in set(matches)}
    return list(map(verdicts.__getitem__, matches))


def _near_misses(finder: Paths, pattern: str) -> str:
    known, trail = [], [""]
    for depth, step, _ in itertools.islice(finder.walk(), _HINTS):
        trail[depth:] = [f"{trail[depth - 1]}{paths.text(step)}"[:200] + "/"]
        known.append(trail[depth][:-1])
    return paths.suggest(pattern.removeprefix("!").replace("*", ""), known)


def _details(tree: Tree, statics: set[int], node: int, children: list[int]) -> set[int]:
    """The children that only describe a container, and stay for as long as it does."""
    origin = tree.type(node)
    first = {BOX: 1, RECORD: len(origin.fields)}.get(origin.core, len(children))
    candidates = [*children[first:], *statics.intersection(children)]
    return {child for child in candidates if tree.type(child) != REFUSED and not tree.has_any(tree.tensors, child)}


def _pruned(tree: Tree, kept: list[bool], details_of: Callable[[int, list[int]], set[int]]) -> Tree:
    numbers = {origin: number for number, origin in reversed(list(enumerate(tree.schema)))}
    schema = list(tree.schema)
    dropped = list(itertools.accumulate(map(operator.not_, kept), initial=0))
    types: list[int] = []
    payloads: list[Any] = []

    def add(origin: Type, payload: Any) -> None:
        if origin not in numbers:
            numbers[origin] = len(schema)
            schema.append(origin)
        types.append(numbers[origin])
        payloads.append(payload)

    pending = [(0, False)]
    while pending:
        node, whole = pending.pop()
        end, origin, payload = tree.ends[node], tree.type(node), tree.payloads[node]
        if whole or dropped[end] == dropped[node]:
            types += tree.types[node:end]
            payloads += tree.payloads[node:end]
            continue
        if not kept[node]:
            add(OMITTED, None)
            continue
        children = tree.children(node)
        details = details_of(node, children)
        if origin.core == MAP:
            stay = list(map(kept.__getitem__, children))
            payload, children = list(itertools.compress(payload, stay)), list(itertools.compress(children, stay))
        elif origin.attributes:
            count = len(origin.fields)
            pairs = [pair for pair in zip(origin.attributes, children[count:]) if kept[pair[1]] or pair[1] in details]
            origin = origin._replace(attributes=tuple(name for name, _ in pairs))
            children = [*children[:count], *(child for _, child in pairs)]
        if origin.kind in _INDIVISIBLE:
            origin = origin._replace(kind="state" if origin.core == BOX else "record", name=origin.short_name)
        add(origin, payload)
        pending += [(child, child in details) for child in reversed(children)]
    return Tree(schema, types, payloads)
