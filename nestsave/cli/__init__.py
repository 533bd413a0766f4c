"""The `nestsave` command."""

import gc

import click

from nestsave.cli.command import version
from nestsave.cli.convert import convert
from nestsave.cli.diff import diff
from nestsave.cli.inspect import inspect
from nestsave.cli.verify import verify


@click.group(
    commands=[inspect, convert, diff, verify],
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog="""\b
Examples:
  nestsave inspect model.nest
  nestsave convert model.safetensors model.nest --nest
  nestsave diff before.nest after.nest
  nestsave verify checkpoints/*.nest""",
)
@version
def main() -> None:
    """Inspect, convert, compare and verify checkpoints."""
    gc.freeze()  # searching the imported modules for cycles, now and at exit, would be a tenth of a short command
