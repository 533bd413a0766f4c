"""`nestsave inspect`."""

import json
import sys
from typing import Any

import click
from rich.cells import cell_len

from nestsave.checkpoint import Checkpoint
from nestsave.cli.terminal import Terminal, bar
from nestsave.outline import Line, Outline
from nestsave.summary import Summary, inline_text, json_value, type_name
from nestsave.text import counted, plain, size
from nestsave.tree import paths
from nestsave.tree.paths import Paths

_SCREEN = 44
_METADATA_LINES = 12
_BAR, _SIZE = 10, 9


@click.command(
    epilog="""\b
Examples:
  nestsave inspect model.nest
  nestsave inspect model.nest encoder/layers/0 --all
  nestsave inspect model.nest --json --depth 1"""
)
@click.argument("file")
@click.argument("path", required=False)
@click.option("--depth", type=click.IntRange(min=0), help="Show this many levels, instead of about a screen.")
@click.option("--all", "everything", is_flag=True, help="Show every node, with no folding.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object, with no folding.")
def inspect(file: str, path: str | None, depth: int | None, everything: bool, as_json: bool) -> None:
    """Show what FILE holds, or the part of it at PATH."""
    with Checkpoint(file) as checkpoint, checkpoint.explaining():
        summary = Summary(checkpoint, checkpoint.paths.find(path or ""))
        if as_json:
            sys.stdout.write(json.dumps(_facts(checkpoint, summary) | {"tree": list(summary.entries(depth))}) + "\n")
        else:
            terminal, outline = Terminal(), Outline(summary, fold=not everything)
            _print_summary(terminal, checkpoint, summary, everything)
            budget = None if everything or depth is not None else _SCREEN
            _print_tree(terminal, list(outline.lines(budget=budget, depth=depth)))
            if outline.closed:
                terminal.print(terminal.style("\nFor more, give a path inside the file, --depth or --all.", dim=True))
    sys.stdout.flush()


def _facts(checkpoint: Checkpoint, summary: Summary) -> dict[str, Any]:
    totals, reader = summary.totals(), checkpoint.reader
    return {
        "file": checkpoint.name,
        "file_bytes": reader.header.length,
        "schema_bytes": len(reader.schema),
        "compression": "zstd" if reader.index.blocks["codec"].any() else None,
        "tensors": totals.tensors,
        "parameters": totals.parameters,
        "bytes": totals.nbytes,
        "dtypes": totals.dtypes,
        "metadata": json_value(Paths(checkpoint.metadata_tree), 0),
    }


def _print_summary(terminal: Terminal, checkpoint: Checkpoint, summary: Summary, everything: bool) -> None:
    totals, reader = summary.totals(), checkpoint.reader
    stored = size(reader.header.length) + (", zstd" if reader.index.blocks["codec"].any() else "")
    shares = (f"{plain(name, 40)} {count / max(totals.parameters, 1):.0%}" for name, count in totals.dtypes.items())
    rows = [
        ("file", f"{plain(checkpoint.name)} ({stored})"),
        ("tensors", totals.brief()),
        ("dtypes", ", ".join(shares).replace(" 0%", " <1%") or "none"),
        ("schema", f"{counted(len(checkpoint.tree.schema), 'type')}, {size(len(reader.schema))}"),
    ]
    finder = Paths(checkpoint.metadata_tree)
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
