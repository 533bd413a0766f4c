"""`nestsave inspect` of a History's directory."""

import datetime
from typing import Any

from nestsave.cli.command import json_numbers
from nestsave.cli.terminal import Terminal
from nestsave.history.steps import Step
from nestsave.text import plain, size


def facts(directory: str, steps: list[Step]) -> dict[str, Any]:
    rows = [
        {
            "step": step.number,
            "path": str(step.path),
            "damaged": step.sequence is None,
            "time": step.time,
            "bytes": step.nbytes,
            "metrics": json_numbers(step.metrics),
        }
        for step in steps
    ]
    return {"directory": directory, "latest": steps[-1].number, "steps": rows}


def print_steps(terminal: Terminal, steps: list[Step]) -> None:
    """In the order of saving."""
    names = list(dict.fromkeys(name for step in steps for name in step.metrics))
    rows = [["step", "saved", "size", *(plain(str(name), 40) for name in names), ""]]
    for step in steps:
        saved = "damaged" if step.time is None else f"{datetime.datetime.fromtimestamp(step.time):%Y-%m-%d %H:%M:%S}"
        metrics = (f"{step.metrics[name]:.6g}" if name in step.metrics else "" for name in names)
        stored = size(step.nbytes) if step.nbytes else ""
        rows.append([str(step.number), saved, stored, *metrics, "latest" * (step is steps[-1])])
    widths = [max(map(len, column)) for column in zip(*rows)]
    for at, row in enumerate(rows):
        terminal.print(terminal.style("  ".join(map(str.rjust, row, widths)).rstrip(), bold=not at))
