"""Guess the renames that would turn unexpected paths into missing ones."""

import itertools
import re
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from nestsave.restoring.renaming import POSITION
from nestsave.text import listing, plain

# Only so many paths are tried, so that the time stays in proportion to their count.
_RULES, _PROBES, _SAMPLE = 6, 8, 1000
_POSITIONS = re.compile(rf"/(?:{POSITION.pattern})(?![^/])")


class Guess(NamedTuple):
    rules: dict[str, str]
    sources: list[str]  # the paths that they change
    renumber: bool

    def subtree(self, steps: list[str]) -> str | None:
        """The step that the only rule takes off the front, if that is all it does."""
        return next((step for step in steps if self.rules == {f"^{re.escape(step)}/": ""}), None)

    def __str__(self) -> str:
        rules = ", ".join(f"{_literal(old, 'r')}: {_literal(new, '')}" for old, new in self.rules.items())
        options = [f"rename={{{rules}}}"] * bool(rules) + ["renumber=True"] * self.renumber
        examples = listing([plain(path, 80) for path in self.sources[:2]], 2, len(self.sources))
        return f"the file has {examples}: {', '.join(options)}?"


def _literal(text: str, prefix: str) -> str:
    is_simple = text.isprintable() and '"' not in text and (prefix or "\\" not in text)
    return f'{prefix}"{text}"' if is_simple else repr(text)


def guess(missing: dict[str, Hashable], unexpected: dict[str, Hashable], matched: list[str]) -> Guess | None:
    """Each path comes with its shape. A rule must leave the `matched` paths alone."""
    rules: dict[str, str] = {}
    sources: list[str] = []
    missing, left = dict(missing), [(path, path, shape) for path, shape in unexpected.items()]
    for _ in range(_RULES):
        sample = left[:_SAMPLE] + left[_SAMPLE :: 1 + len(left) // _SAMPLE]
        scores = {}
        for old, new in dict.fromkeys(_candidates(missing, sample)):
            pattern = re.compile(old)
            if old not in rules and not any(map(pattern.search, matched)):
                results = ((pattern.sub(new, path), shape) for _, path, shape in sample)
                scores[old, new] = len({path for path, shape in results if missing.get(path, missing) == shape})
        if not any(scores.values()):
            break
        old, rules[old] = max(scores, key=scores.__getitem__)
        pattern = re.compile(old)
        left = [(source, pattern.sub(rules[old], path), shape) for source, path, shape in left]
        sources += [source for source, path, _ in left if path in missing]
        left = [entry for entry in left if missing.pop(entry[1], missing) is missing]
    shifted = set(map(_unnumbered, missing))
    moved = [source for source, path, _ in left if _unnumbered(path) in shifted]
    return Guess(rules, sources + moved, bool(moved)) if rules or moved else None


def _unnumbered(path: str) -> str:
    """With a dot, which no path holds, for each position."""
    return _POSITIONS.sub("/.", f"/{path}")


def _candidates(missing: dict[str, Hashable], sample: list[tuple[str, str, Hashable]]) -> Iterator[tuple[str, str]]:
    for wanted, shape in itertools.islice(missing.items(), _PROBES):
        steps = wanted.split("/")
        similar = (path.split("/") for _, path, other in sample if other == shape)
        if not (found := max(similar, key=lambda path: sum(_shared(path, steps)), default=None)):
            continue
        head, tail = _shared(found, steps)
        # A rule that swaps one position for another would shuffle the layers between them.
        if _unnumbered("/".join(found)) == _unnumbered(wanted) or (len(missing) > 1 and not head + tail):
            continue
        for start, anchor in ((0, "^"), (head, "/"), (head - 1, "/")) if head else ((0, "^"),):
            old, new = (path[start : len(path) - tail] for path in (found, steps))
            if not tail:
                yield f"{anchor}{re.escape('/'.join(old))}$", _replacement(anchor, "/".join(new))
            elif old or anchor == "^":
                old_text, new_text = ("".join(f"{step}/" for step in path) for path in (old, new))
                yield anchor + re.escape(old_text), _replacement(anchor, new_text)


def _replacement(anchor: str, text: str) -> str:
    return anchor.strip("^") + text.replace("\\", "\\\\")


def _shared(one: list[str], other: list[str]) -> tuple[int, int]:
    """How many steps two paths share at the start, and then at the end."""
    tail = _same_start(one[::-1], other[::-1])
    return _same_start(one[: len(one) - tail], other[: len(other) - tail]), tail


def _same_start(one: list[str], other: list[str]) -> int:
    return sum(itertools.takewhile(bool, map(str.__eq__, one, other)))
