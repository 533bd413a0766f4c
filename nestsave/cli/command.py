"""What the commands share: options, JSON output, and errors as one line with an exit status."""

import ast
import io
import json
import math
import re
import shlex
import sys
from contextlib import suppress
from typing import Any

import click

from nestsave.errors import NestsaveError
from nestsave.text import plain

_CREDENTIAL = re.compile("key$|secret|password|token|user(name)?$")  # text, even if it looks like a number
FAILURES = (NestsaveError, OSError, ImportError, MemoryError)

version = click.version_option(package_name="nestsave", message="nestsave %(version)s")
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
nest_option = click.option("--nest", is_flag=True, help="Split dotted names, such as a.0.weight, into a tree.")
at_option = click.option("--at", metavar="PATH", help="Use only the subtree at this path.")
select_option = click.option(
    "--select",
    metavar="PATTERN",
    multiple=True,
    help="Keep matching paths: * is within a step, ** crosses steps, and a leading ! excludes. May be repeated.",
)


def _storage_options(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for entry in given:
        name, is_pair, text = entry.partition("=")
        *groups, key = name.split(".")
        group = options
        for step in groups:
            group = group.setdefault(step, {}) if isinstance(group, dict) else None
        if not is_pair or not key or not isinstance(group, dict):
            raise click.BadParameter("each must be KEY=VALUE, with a key of its own")  # the entry may be a secret
        group[key] = text
        with suppress(ValueError):
            if isinstance(value := json.loads(text), dict) or not _CREDENTIAL.search(key):
                group[key] = value
    return options


storage_option = click.option(
    "--storage-option",
    "storage_options",
    metavar="KEY=VALUE",
    multiple=True,
    callback=_storage_options,
    help="An fsspec option for URLs, such as anon=true. A dot nests keys, and a value may be JSON. May be repeated.",
)


class Command(click.Command):
    failure_status = 1

    def invoke(self, ctx: click.Context) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        try:
            try:
                return super().invoke(ctx)
            finally:
                sys.stdout.flush()
        except BrokenPipeError:
            raise  # click ends quietly
        except KeyboardInterrupt:
            ctx.exit(130)
        except ValueError as error:
            raise click.UsageError(_as_flags(message(error)), ctx) from None
        except FAILURES as error:
            click.echo(f"Error: {message(error)}", err=True)
            ctx.exit(self.failure_status)


def message(error: BaseException) -> str:
    if isinstance(error, OSError) and error.filename:
        return plain(f"{error.filename}: {error.strerror}", None)
    text = (str(error) or type(error).__name__).replace("with tensors_only=True", "with --tensors-only")
    return plain(re.sub(r"select=(\[.*\])(?=\.$)", _select_flags, text.replace("with at or", "with --at or")), None)


def _select_flags(match: re.Match[str]) -> str:
    try:
        return " ".join(f"--select {shlex.quote(pattern)}" for pattern in ast.literal_eval(match[1]))
    except (ValueError, SyntaxError, TypeError):
        return match[0]


def _as_flags(text: str) -> str:
    return re.sub(r"(?<!\S)(chunk_bytes|shard_bytes|level=|compression=)", _flag, text).replace("  ", " ")


def _flag(match: re.Match[str]) -> str:
    return "--" + match[0].replace("_", "-").replace("=", " ")


def print_json(facts: dict[str, Any]) -> None:
    sys.stdout.write(json.dumps(facts, allow_nan=False) + "\n")


def json_numbers(facts: dict[str, Any]) -> dict[str, Any]:
    """JSON has no infinity, so that becomes the string "inf"."""
    return {key: str(x) if isinstance(x, float) and not math.isfinite(x) else x for key, x in facts.items()}
