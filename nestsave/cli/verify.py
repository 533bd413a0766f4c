"""`nestsave verify`."""

from typing import Any

import click

from nestsave import loading
from nestsave.cli.command import FAILURES, Command, json_option, message, print_json, storage_option, version
from nestsave.cli.terminal import Terminal
from nestsave.store import places
from nestsave.store.places import StorageOptions
from nestsave.text import counted, plain


@click.command(
    cls=Command,
    short_help="Check every byte of nestsave files.",
    epilog="""\b
Examples:
  nestsave verify model.nest
  nestsave verify checkpoints/*.nest --json""",
)
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@click.option("--threads", type=click.IntRange(min=1), help="How many threads read.")
@json_option
@storage_option
@version
@click.pass_context
def verify(
    context: click.Context, files: tuple[str, ...], threads: int | None, as_json: bool, storage_options: StorageOptions
) -> None:
    """Check every byte of each FILE, and list the damaged tensors. The exit status is 1 unless all are sound."""
    terminal, results = Terminal(), []
    for place in [places.of(file, storage_options) for file in files]:
        result: dict[str, Any] = {"file": place.name, "ok": True, "error": None, "damaged": []}
        try:
            loading.verify(place, threads=threads)
        except FAILURES as error:
            reason = message(error).removeprefix(f"{plain(place.name, None)}: ")
            result |= {"ok": False, "error": reason, "damaged": list(getattr(error, "paths", ()))}
        results.append(result)
        if not as_json:
            _print_result(terminal, **result)
    all_sound = all(result["ok"] for result in results)
    if as_json:
        print_json({"ok": all_sound, "files": results})
    context.exit(0 if all_sound else 1)


def _print_result(terminal: Terminal, file: str, ok: bool, error: str | None, damaged: list[str]) -> None:
    verdict = terminal.style("ok", fg="green") if ok else terminal.style("FAILED", fg="red", bold=True)
    reason = f"{counted(len(damaged), 'damaged tensor')}; copy the file again" if damaged else error
    terminal.print(f"{plain(file, None)}: {verdict}" + ("" if ok else f", {reason}"))
    for path in damaged:
        terminal.print(f"  {path}")
