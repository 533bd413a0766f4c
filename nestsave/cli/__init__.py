"""The `nestsave` command."""

import io
import sys
from typing import Any

import click

from nestsave.cli.inspect import inspect
from nestsave.errors import NestsaveError
from nestsave.text import plain


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except NestsaveError as error:
            message = str(error)
        raise click.ClickException(plain(message, None))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="nestsave", message="nestsave %(version)s")
def main() -> None:
    """Look into nestsave files."""


main.add_command(inspect)
