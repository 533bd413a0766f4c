"""Collect what matching finds, and decide whether the options allow it."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterable

from nestsave import collector
from nestsave.errors import MismatchError
from nestsave.restoring import hints
from nestsave.restoring.options import Matching
from nestsave.restoring.report import Difference, Report
from nestsave.tensors.dtypes import Shape
from nestsave.text import plain
from nestsave.tree.names import NodeNames

_SAMPLE = 2000


class Findings:
    """Everything is kept by name. Missing and unexpected leaves come with a shape, which guides the hints.

    `~node` stands for the name of a node of the target, so that no name is made unless it is shown.
    """

    def __init__(self, target: NodeNames, options: Matching) -> None:
        self.names, self.options, self._target = target.names, options, target
        self.texts = functools.partial(_texts, target)
        self.loaded: list[int] = []
        self.missing: list[tuple[int, Hashable]] = []
        self.unexpected: list[tuple[int, Hashable]] = []
        self.renamed: list[tuple[int, int]] = []
        self.static: dict[int, Difference] = {}
        self.not_restored: list[int] = []
        self.subtrees: Callable[[], list[str]] = list
        self._mismatched: dict[int, Difference] = {}
        self._refused: set[int] = set()

    def differ(self, name: int, difference: Difference, *, allowed: bool = False) -> None:
        name = self._target[~name] if name < 0 else name
        if not allowed or name not in self._mismatched:
            self._mismatched[name] = difference._replace(hint="") if allowed else difference
        if not allowed:
            self._refused.add(name)

    def same_shape(self, name: int, saved: Shape, wanted: Shape) -> bool:
        if saved != wanted:
            hint = "transposed? load_into a transposed view of it" * (sorted(saved) == sorted(wanted))
            self.differ(name, Difference("shape", saved, wanted, hint))
        return saved == wanted

    def check_length(self, name: int, saved: int, wanted: int) -> None:
        if saved != wanted:
            allowed = self.options.missing == "keep" if saved < wanted else self.options.unexpected == "ignore"
            self.differ(name, Difference("length", saved, wanted), allowed=allowed)

    @property
    def ok(self) -> bool:
        lacks = self.missing and self.options.missing == "error"
        return not (self._refused or lacks or (self.unexpected and self.options.unexpected == "error"))

    @collector.paused()
    def report(self) -> Report:
        texts = self.texts
        report = Report(
            functools.partial(texts, self.loaded),
            self.ok,
            texts(name for name, _ in self.missing),
            texts(name for name, _ in self.unexpected),
            dict(zip(texts(self._mismatched), self._mismatched.values())),
            dict(zip(texts(old for old, _ in self.renamed), texts(new for _, new in self.renamed))),
            dict(zip(texts(self.static), self.static.values())),
            texts(self.not_restored),
        )
        if self.missing and self.unexpected:
            self._suggest(report)
        if self.options.missing == "error":
            report._hints.setdefault("missing", 'missing="keep" leaves them as they are')
        if self.options.unexpected == "error":
            report._hints.setdefault("unexpected", 'unexpected="ignore" skips them')
        return report

    def _suggest(self, report: Report) -> None:
        missing, unexpected = (
            {path: shape for path, (_, shape) in zip(paths, found) if shape is not None}
            for paths, found in ((report.missing, self.missing), (report.unexpected, self.unexpected))
        )
        matched = self.texts(self.loaded[:: 1 + len(self.loaded) // _SAMPLE])
        if found := hints.guess(missing, unexpected, matched):
            report.suggested_rename = found.rules
            if len(found.sources) < len(unexpected) and (at := found.subtree(self.subtrees())) and not self.renamed:
                report._hints["unexpected"] = f'at="{plain(at)}" takes only that part of the file'
            if found.rules or not self.options.renumber:
                found = found._replace(renumber=found.renumber and not self.options.renumber)
                line = "missing" if self.options.missing == "error" else "unexpected"
                report._hints[line] = "after your renames, " * bool(self.renamed) + plain(str(found), 1000)

    def raise_unless_ok(self, file: str) -> None:
        if not self.ok:
            report = self.report()
            refused = set(self.texts(self._refused))
            # The message has only what the options do not allow.
            blamed = dataclasses.replace(
                report,
                missing=report.missing * (self.options.missing == "error"),
                unexpected=report.unexpected * (self.options.unexpected == "error"),
                mismatched={path: each for path, each in report.mismatched.items() if path in refused},
            )
            error = MismatchError(blamed.complaint(file))
            vars(error).update(report=report, filename=file)
            raise error


def _texts(target: NodeNames, names: Iterable[int]) -> list[str]:
    return target.names.texts(target[~name] if name < 0 else name for name in names)
