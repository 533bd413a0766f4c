"""`nestsave inspect`."""

import dataclasses
from contextlib import ExitStack
from typing import Any

import click
from rich.cells import cell_len

from nestsave.cli.command import Command, json_numbers, nest_option, print_json, storage_option, version
from nestsave.cli.steps import facts, print_steps
from nestsave.cli.terminal import Terminal, bar, number, sparkline
from nestsave.describing.outline import Line, Outline
from nestsave.describing.summary import Summary, inline_text, json_value, type_name
from nestsave.history.steps import Scanner
from nestsave.measuring import stats
from nestsave.measuring.stats import Stats
from nestsave.opening import Native, Opened, opened
from nestsave.progress import metered
from nestsave.store import places
from nestsave.store.local import Place
from nestsave.store.places import StorageOptions
from nestsave.text import counted, listing, plain, size
from nestsave.tree import paths
from nestsave.tree.nodes import TENSOR
from nestsave.tree.paths import Paths

_SCREEN = 44
_METADATA_LINES = 12
_BAR, _SIZE, _NUMBER = 10, 9, 10


@click.command(
    cls=Command,
    short_help="Show what a checkpoint holds.",
    epilog="""\b
Examples:
  nestsave inspect model.nest
  nestsave inspect model.nest encoder/layers/0 --all
  nestsave inspect model.safetensors h/0 --nest --stats
  nestsave inspect model.nest --json --depth 1
  nestsave inspect s3://bucket/model.nest --storage-option anon=true
  nestsave inspect runs/baseline""",
)
@click.argument("file")
@click.argument("path", required=False)
@click.option("--depth", type=click.IntRange(min=0), help="Show this many levels, instead of about a screen.")
@click.option("--all", "everything", is_flag=True, help="Show every node, with no folding.")
@click.option("--stats", "with_stats", is_flag=True, help="Read each tensor for its range, mean and histogram.")
@nest_option
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with no folding.")
@storage_option
@version
def inspect(
    file: str,
    path: str | None,
    depth: int | None,
    everything: bool,
    with_stats: bool,
    nest: bool,
    as_json: bool,
    storage_options: StorageOptions,
) -> None:
    """Show what FILE holds, or the part of it at PATH. It may be in any format that convert reads.

    For the directory of a History, list its steps.
    """
    place = places.of(file, storage_options)
    if path is None and place.is_local and _list_steps(place, as_json):
        return
    with ExitStack() as stack:
        try:
            found = stack.enter_context(opened(place))
        except IsADirectoryError:  # asking a store first would cost every file a request
            if path is None and _list_steps(place, as_json):
                return
            raise
        stack.enter_context(found.explaining())
        finder = Paths(found.part(nest, None, None))
        summary = Summary(finder, found.forms, finder.find(path or ""))
        measured = _measure(found, summary) if with_stats else {}
        if as_json:
            print_json(_facts(found, summary) | {"tree": _entries(summary, depth, measured)})
            return
        terminal = Terminal()
        _print_summary(terminal, found, summary, everything)
        if with_stats:
            _print_stats(terminal, summary, measured)
            return
        outline = Outline(summary, fold=not everything)
        budget = None if everything or depth is not None else _SCREEN
        _print_tree(terminal, list(outline.lines(budget=budget, depth=depth)))
        if outline.closed:
            terminal.print(terminal.style("\nFor more, give a path inside the file, --depth or --all.", dim=True))


def _list_steps(directory: Place, as_json: bool) -> bool:
    if steps := Scanner(directory).scan():
        print_json(facts(directory.name, steps)) if as_json else print_steps(Terminal(), steps)
    return bool(steps)


def _measure(found: Opened, summary: Summary) -> dict[int, Stats]:
    with metered(None, "Reading") as meter:
        return stats.measure(found, [summary.tree.payloads[node] for node in summary.arrays()], meter)


def _entries(summary: Summary, depth: int | None, measured: dict[int, Stats]) -> list[dict[str, Any]]:
    entries = []
    for node, entry in summary.entries(depth):
        if entry["kind"] == TENSOR and (own := measured.get(summary.tree.payloads[summary.tree.content(node)])):
            entry["stats"] = json_numbers(dataclasses.asdict(own))
        entries.append(entry)
    return entries


def _compression(found: Opened) -> str | None:
    return "zstd" if isinstance(found, Native) and found.reader.index.blocks["codec"].any() else None


def _facts(found: Opened, summary: Summary) -> dict[str, Any]:
    return {
        "file": found.name,
        "format": found.format,
        "file_bytes": found.file_bytes,
        "schema_bytes": len(found.reader.schema) if isinstance(found, Native) else None,
        "compression": _compression(found),
        **summary.totals().as_json(),
        "metadata": json_value(Paths(found.metadata_tree), 0),
    }


def _print_summary(terminal: Terminal, found: Opened, summary: Summary, everything: bool) -> None:
    totals = summary.totals()
    stored = (None if isinstance(found, Native) else found.format, size(found.file_bytes), _compression(found))
    shares = (f"{plain(name, 40)} {count / max(totals.parameters, 1):.0%}" for name, count in totals.dtypes.items())
    rows = [
        ("file", f"{plain(found.name)} ({', '.join(filter(None, stored))})"),
        ("tensors", totals.brief()),
        ("dtypes", ", ".join(shares).replace(" 0%", " <1%") or "none"),
    ]
    if isinstance(found, Native):
        rows.append(("schema", f"{counted(len(found.tree.schema), 'type')}, {size(len(found.reader.schema))}"))
    elif nodes := summary.tree.where(lambda origin: origin.kind == "unreadable"):
        rows.append(("warning", f"cannot read {listing(list(map(summary.paths.describe, nodes[:3])), 3, len(nodes))}"))
    finder = Paths(found.metadata_tree)
    entries = finder.entries(0)
    shown = entries if everything else entries[:_METADATA_LINES]
    for at, (key, node) in enumerate(shown):
        value = inline_text(finder, node) or f"{plain(type_name(finder.tree, node))} (see --json)"
        rows.append(("" if at else "metadata", f"{plain(paths.text(key))}: {value}"))
    if len(shown) < len(entries):
        rows.append(("", f"… {len(entries) - len(shown):,} more"))
    for label, text in rows:
        terminal.print(terminal.style(f"{label:<10}", bold=True) + text)
    terminal.print()


def _print_tree(terminal: Terminal, lines: list[Line]) -> None:
    names = min(max(cell_len(line.guide + line.name) for line in lines), 100)
    details = min(max(cell_len(line.detail) for line in lines), 80)
    bars = _BAR
    if terminal.width is not None:
        bars = _BAR if terminal.width >= 100 else _BAR // 2
        room = max(terminal.width - _SIZE - bars - 4, 20)
        names = min(names, max(room - details, room // 2))
        details = min(details, room - names)
    for guide, name, detail, nbytes in lines:
        left = terminal.fit(guide + name, names)
        text = terminal.style(left[: len(guide)], dim=True) + left[len(guide) :] + "  "
        if nbytes:
            text += terminal.style(terminal.fit(detail, details), fg="cyan") + f" {size(nbytes):>{_SIZE - 1}} "
            text += terminal.style(bar(nbytes / lines[0].nbytes, bars), fg="green")
        else:
            text += terminal.style(terminal.fit(detail, details + _SIZE + bars).rstrip(), fg="cyan")
        terminal.print(text)


def _print_stats(terminal: Terminal, summary: Summary, measured: dict[int, Stats]) -> None:
    nodes = [node for node in summary.arrays() if summary.tree.payloads[node] in measured]
    rows = [(summary.paths.describe(node, "/"), node, measured[summary.tree.payloads[node]]) for node in nodes]
    if not rows:
        terminal.print("No tensor holds numbers.")
        return
    flags = [" ".join(f"{n:,} {name}" for name, n in (("NaN", own.nan), ("inf", own.inf)) if n) for *_, own in rows]
    forms = [summary.form_text(node) for _, node, _ in rows]
    names, widest = min(max(len("tensor"), *(cell_len(row[0]) for row in rows)), 100), max(map(len, forms)) + 2
    if terminal.width is not None:
        room = terminal.width - 3 * _NUMBER - stats.BINS - 3 - max(map(len, flags))
        widest *= names + widest <= room
        names = min(names, max(room, 12))
    titles = "".join(f"{title:>{_NUMBER}}" for title in ("min", "max", "mean"))
    terminal.print(terminal.style(f"{'tensor':<{names + widest}}{titles}  histogram", bold=True))
    for (name, _, own), form, flag in zip(rows, forms, flags):
        text = terminal.fit(name, names, keep_end=True) + terminal.style(
            f"  {form}".ljust(widest) * bool(widest), fg="cyan"
        )
        text += "".join(f"{'-' if x is None else number(x):>{_NUMBER}}" for x in (own.min, own.max, own.mean))
        text += "  " + terminal.style(sparkline(own.histogram), fg="green")
        terminal.print(f"{text} {terminal.style(flag, fg='red', bold=True)}")
    if flagged := [name for (name, *_), flag in zip(rows, flags) if flag]:
        verdict = f"NaN or infinity in {counted(len(flagged), 'tensor')}: {listing(flagged)}"
        terminal.print(terminal.style(f"\n{verdict}", fg="red", bold=True))
    else:
        terminal.print("\nAll values are finite.")
