"""`nestsave convert`."""

import errno
import re
import warnings
from typing import Any

import click

from nestsave import converting, formats
from nestsave.cli.command import (
    Command,
    at_option,
    json_option,
    nest_option,
    print_json,
    select_option,
    storage_option,
    version,
)
from nestsave.cli.terminal import Terminal
from nestsave.store import places
from nestsave.store.local import Place
from nestsave.store.places import StorageOptions
from nestsave.text import plain


def _entries(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    if wrong := [entry for entry in given if "=" not in entry]:
        raise click.BadParameter(f"{plain(wrong[0])} is not KEY=VALUE")
    return dict(entry.split("=", 1) for entry in given)


@click.command(
    cls=Command,
    short_help="Convert a checkpoint to another format.",
    epilog="""\b
Examples:
  nestsave convert model.pt model.nest --compression zstd
  nestsave convert hub/llama model.nest --nest
  nestsave convert flux.jld2 model.nest --at model_state
  nestsave convert run.nest model.safetensors --at model --rename '^fc/' head/""",
)
@click.argument("source")
@click.argument("destination")
@nest_option
@at_option
@select_option
@click.option("--tensors-only", is_flag=True, help="Leave out all that is not a tensor.")
@click.option(
    "--rename", nargs=2, multiple=True, metavar="REGEX NEW", help="Replace a pattern in each path. May be repeated."
)
@click.option("--compression", type=click.Choice(["zstd"]), help="Compress a .nest destination.")
@click.option("--level", type=int, help="A zstd level from 1 to 22, in place of the one tuned for weights.")
@click.option("--chunk-bytes", type=int, help="The largest block of a .nest destination.")
@click.option("--shard-bytes", type=int, help="The size of a safetensors shard (default: 5 GB).")
@click.option(
    "--metadata", multiple=True, metavar="KEY=VALUE", callback=_entries, help="Add an entry. May be repeated."
)
@click.option("--durable/--no-durable", default=True, help="Wait until the file is on the disk (the default).")
@click.option("--threads", type=click.IntRange(min=1), help="How many threads move bytes.")
@click.option("--force", "-f", is_flag=True, help="Replace DESTINATION if it exists.")
@json_option
@storage_option
@version
def convert(
    source: str,
    destination: str,
    select: tuple[str, ...],
    rename: tuple[tuple[str, str], ...],
    force: bool,
    as_json: bool,
    storage_options: StorageOptions,
    **options: Any,
) -> None:
    """Convert SOURCE, whose format is told from its content, to DESTINATION, whose extension names its format.

    \b
    In:   nestsave, safetensors (a file or a Hugging Face folder), PyTorch,
          NumPy .npz, HDF5, Flax msgpack, Julia JLD2, Burn .mpk and .bpk, Nx
    Out:  .nest, .safetensors, .safetensors.index.json (with shards),
          .pt, .pth, .bin, .ckpt, .npz, .h5, .hdf5

    --nest, --at, --select, --tensors-only and --rename apply in that order.
    """
    origin, place = places.of(source, storage_options), places.of(destination, storage_options)
    if not force:
        _refuse_to_replace(place)
    rules: dict[str, str] = {}
    for pattern, replacement in rename:
        while pattern in rules:  # an empty group makes it another key, and the same rule
            pattern += "(?:)"
        rules[pattern] = replacement
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        done = converting.convert(origin, place, select=select or None, rename=rules or None, **options)
    notes = [plain(str(warning.message), None) for warning in caught]
    for note in notes:
        click.echo(f"Warning: {note}", err=True)
    if as_json:
        ends = {"source": origin.name, "source_format": done.source_format}
        ends |= {"destination": place.name, "destination_format": done.destination_format}
        print_json(ends | done.totals.as_json() | {"warnings": notes})
    else:
        Terminal().print(f"{plain(origin.name)} ({done.source_format}) → {plain(place.name)}: {done.totals.brief()}")


def _refuse_to_replace(place: Place) -> None:
    taken = [place.name] if place.exists() else []
    if (name := place.basename).lower().endswith(formats.SHARD_INDEX):
        shard = re.compile(re.escape(name[: -len(formats.SHARD_INDEX)]) + r"-.{5}-of-.{5}\.safetensors")
        taken += [place.parent().join(found).name for found in sorted(place.parent().files(shard))]
    if taken:
        raise FileExistsError(errno.EEXIST, "it already exists; pass --force to replace it", taken[0])
