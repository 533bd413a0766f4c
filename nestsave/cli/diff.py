"""`nestsave diff`."""

import collections
import dataclasses
import operator
from collections.abc import Iterable
from typing import Any

import click
from rich.cells import cell_len

from nestsave.cli.command import (
    Command,
    at_option,
    json_numbers,
    json_option,
    nest_option,
    print_json,
    select_option,
    storage_option,
    version,
)
from nestsave.cli.terminal import Terminal, number
from nestsave.errors import MismatchError
from nestsave.measuring import diffing
from nestsave.measuring.diffing import ADDED, CHANGED, REMOVED, Difference, Differences
from nestsave.opening import Opened, opened
from nestsave.progress import metered
from nestsave.store import places
from nestsave.store.places import StorageOptions
from nestsave.text import plain
from nestsave.tree.erase import erase
from nestsave.tree.nodes import Tree
from nestsave.tree.select import select as selected

_MARKS = {REMOVED: ("-", "red"), ADDED: ("+", "green"), CHANGED: ("~", "yellow")}
_SHOWN = 20  # of each kind, on a terminal


class _Diff(Command):
    failure_status = 2


@click.command(
    cls=_Diff,
    short_help="Show how two checkpoints differ.",
    epilog="""\b
Examples:
  nestsave diff before.nest after.nest
  nestsave diff model.safetensors model.nest --nest
  nestsave diff a.nest b.nest --at model --select '**/bias' --json""",
)
@click.argument("old", metavar="A")
@click.argument("new", metavar="B")
@nest_option
@at_option
@select_option
@click.option("--all", "everything", is_flag=True, help="On a terminal, too, list every difference.")
@json_option
@storage_option
@version
@click.pass_context
def diff(
    context: click.Context,
    old: str,
    new: str,
    nest: bool,
    at: str | None,
    select: tuple[str, ...],
    everything: bool,
    as_json: bool,
    storage_options: StorageOptions,
) -> None:
    """List the paths that B adds to, removes from or changes in A. Each may be in any format that convert reads.

    The exit status is 0 if they are equal, 1 if they differ, and 2 after an error.
    """
    first, second = places.of(old, storage_options), places.of(new, storage_options)
    with opened(first) as before, opened(second) as after, metered(None, "Comparing") as meter:
        old_tree, new_tree = _parts([before, after], nest, at, select)
        found = diffing.diff(before, old_tree, after, new_tree, meter)
    if at is not None or select:
        found.metadata = []
    is_equal = not found.state and not found.metadata
    if as_json:
        lists = {kind: [_facts(entry) for entry in found.state if entry.kind == kind] for kind in _MARKS}
        metadata = [{"change": entry.kind} | _facts(entry) for entry in found.metadata]
        largest = {name: (_largest(found, name) or [None])[0] for name in ("max_abs", "max_rel")}
        totals = {"unchanged": found.unchanged, **json_numbers(largest)}
        print_json({"a": first.name, "b": second.name, "equal": is_equal, **lists, "metadata": metadata, **totals})
    elif not is_equal:
        _print_differences(Terminal(), found, everything)
    context.exit(0 if is_equal else 1)


def _parts(files: list[Opened], nest: bool, at: str | None, patterns: tuple[str, ...]) -> list[Tree]:
    """A pattern has to match in only one of the files."""
    wholes = [file.part(nest, at, None) for file in files]
    used = [[pattern for pattern in patterns if _matches(whole, pattern)] for whole in wholes]
    nowhere = [pattern for pattern in patterns if not any(pattern in own for own in used)]
    trees = []
    for file, whole, own in zip(files, wholes, used):
        with file.explaining():
            tree = selected(whole, own + nowhere or None)
        trees.append(erase({}) if _includes(patterns) and not _includes(own) else tree)
        file.require_readable(trees[-1])
    return trees


def _includes(patterns: Iterable[str]) -> bool:
    return not all(pattern.startswith("!") for pattern in patterns)


def _matches(tree: Tree, pattern: str) -> bool:
    try:
        selected(tree, pattern.removeprefix("!"))
    except MismatchError:
        return False
    return True


def _facts(entry: Difference) -> dict[str, Any]:
    sides = {side: text for side, text in (("a", entry.old), ("b", entry.new)) if text is not None}
    return {"path": entry.path} | sides | json_numbers(dataclasses.asdict(entry.distance) if entry.distance else {})


def _largest(found: Differences, measure: str) -> tuple[float, str] | None:
    """Among tensors only, or a step counter would always be the answer."""
    entries = (entry for entry in found.state if entry.distance and entry.is_tensor)
    changes = ((getattr(entry.distance, measure), entry.path) for entry in entries)
    return max((change for change in changes if change[0] is not None), key=operator.itemgetter(0), default=None)


def _detail(entry: Difference) -> str:
    distance = entry.distance
    if entry.old is None or entry.new is None:
        return entry.old or entry.new or ""
    parts = [f"{entry.old} → {entry.new}"] if entry.old != entry.new else []
    if distance is not None and distance.max_abs is not None and distance.max_rel is not None:
        parts.append(f"abs {number(distance.max_abs)}, rel {number(distance.max_rel)}")
    if distance is not None and distance.nonfinite:
        parts.append(f"{distance.nonfinite:,} with NaN or inf")
    if distance is not None and distance.elements > 1:
        count = "all" if distance.changed == distance.elements else f"{distance.changed:,} of"
        parts.append(f"{count} {distance.elements:,} differ")
    return ", ".join(parts) or f"another {entry.new}"


def _print_differences(terminal: Terminal, found: Differences, everything: bool) -> None:
    entries = found.state + [entry._replace(path=f"(metadata) {entry.path}") for entry in found.metadata]
    counts: collections.Counter[str] = collections.Counter()
    shown = []
    for entry in entries:
        counts[entry.kind] += 1
        if everything or terminal.width is None or counts[entry.kind] <= _SHOWN:
            shown.append((entry.kind, plain(entry.path, None) or "/", _detail(entry)))
    width = min(max(cell_len(path) for _, path, _ in shown), 100)
    if terminal.width is not None:
        width = min(width, max(terminal.width - 4 - max(cell_len(detail) for *_, detail in shown), terminal.width // 3))
    for kind, path, detail in shown:
        mark, colour = _MARKS[kind]
        terminal.print(terminal.style(f"{mark} {terminal.fit(path, width, keep_end=True)}", fg=colour) + f"  {detail}")
    if len(shown) < len(entries):
        terminal.print(terminal.style(f"… {len(entries) - len(shown):,} more; --all lists them.", dim=True))
    totals = ", ".join(f"{counts[kind]:,} {kind}" for kind in (ADDED, REMOVED, CHANGED))
    terminal.print(terminal.style(f"\n{totals}, {found.unchanged:,} equal", bold=True))
    for name, label in (("max_abs", "absolute"), ("max_rel", "relative")):
        if largest := _largest(found, name):
            lead = f"largest {label} change: {number(largest[0])} in "
            room = max((terminal.width or 0) - len(lead), 20)
            terminal.print(lead + terminal.fit(plain(largest[1]) or "/", room, keep_end=True))
