"""What a restore did, or would do, and how that is printed."""

import collections
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from nestsave.text import listing, plain

_NAMES = 4  # in one line
_LINES = 8  # for all differences of one table
_SUMMARIES = {
    "shape": "of another shape",
    "dtype": "of another dtype",
    "length": "of another length",
    "type": "of another type",
    "tie": "tied to a different value",
    "group": "in another parameter group",
    "position": "in another position",
    "rank": "saved for each rank",
    "range": "out of range for its cast",
}


class Difference(NamedTuple):
    """How the file and the target disagree at one path."""

    kind: str  # a key of `_SUMMARIES`, or "static"
    file: Any
    target: Any
    hint: str = ""

    def __str__(self) -> str:
        return plain(f"file {self.file}, target {self.target}") + f"  ({self.hint})" * bool(self.hint)


@dataclass(repr=False, eq=False)
class Report:
    """Paths are the target's, except in `unexpected` and the keys of `renamed`."""

    _loaded: Callable[[], list[str]]
    ok: bool = True  # whether the options allow every difference
    missing: list[str] = field(default_factory=list)  # in the target, not in the file
    unexpected: list[str] = field(default_factory=list)  # in the file (after renames), not in the target
    mismatched: dict[str, Difference] = field(default_factory=dict)
    renamed: dict[str, str] = field(default_factory=dict)
    static: dict[str, Difference] = field(default_factory=dict)  # the target keeps its own
    not_restored: list[str] = field(default_factory=list)  # tensors that are no part of the target's state
    suggested_rename: dict[str, str] = field(default_factory=dict)
    _hints: dict[str, str] = field(default_factory=dict)

    @cached_property
    def loaded(self) -> list[str]:
        return self._loaded()

    def _facts(self) -> list[Any]:
        return [self.loaded, *(value for name, value in vars(self).items() if name[0] != "_" and name != "loaded")]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Report) and self._facts() == other._facts()

    def __repr__(self) -> str:
        renames = [f"{_name(old)} -> {_name(new)}" for old, new in list(self.renamed.items())[:2]]
        rows = [("loaded" if self.ok else "matched", _some(self.loaded) or "nothing")]
        rows += [("renamed", listing(renames, 2, len(self.renamed)))] * bool(renames)
        rows += [*self._problems(), *_differences(self.static, _NAMES)]
        rows += [("not restored", _some(self.not_restored))] * bool(self.not_restored)
        return _table(rows, "")

    def complaint(self, file: str) -> str:
        """The message of the error for a target that does not fit."""
        counts = collections.Counter({"missing": len(self.missing), "unexpected": len(self.unexpected)})
        counts.update(_SUMMARIES[difference.kind] for difference in self.mismatched.values())
        summary = ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
        table = _table(list(self._problems()), "  ")
        return f"{plain(file, None)} does not fit the target: {summary}. Nothing was changed.\n{table}"

    def _problems(self) -> Iterator[tuple[str, str]]:
        for label, paths in (("missing", self.missing), ("unexpected", self.unexpected)):
            if paths:
                yield label, _some(paths) + (f"  ({self._hints[label]})" if label in self._hints else "")
        yield from _differences(self.mismatched, _LINES)


def _name(path: str) -> str:
    return plain(path, 80) or "the root"


def _some(paths: list[str]) -> str:
    return listing(list(map(_name, paths[:_NAMES])), _NAMES, len(paths))


def _differences(found: dict[str, Difference], lines: int) -> Iterator[tuple[str, str]]:
    """Each kind gets its share of the lines, so that a thousand of one do not hide another."""
    kinds = collections.defaultdict(list)
    for path, difference in found.items():
        kinds[difference.kind].append(path)
    for kind, paths in kinds.items():
        shown = paths[: max(1, lines // len(kinds))]
        width = max(len(_name(path)) for path in shown)
        yield from ((kind, f"{_name(path):{width}}  {found[path]}") for path in shown)
        if len(paths) > len(shown):
            yield "", f"and {len(paths) - len(shown):,} more"


def _table(rows: list[tuple[str, str]], indent: str) -> str:
    width = max(len(label) for label, _ in rows)
    return "\n".join(f"{indent}{label:{width}}  {text}" for label, text in rows)
