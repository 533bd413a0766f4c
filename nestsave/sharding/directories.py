"""Save the state of all ranks into one directory."""

import os
import re
from collections.abc import Mapping
from typing import Any

from nestsave import data_files, jobs, pending
from nestsave.checkpoint import ROOT
from nestsave.errors import NestsaveError, about
from nestsave.progress import Progress
from nestsave.saving import check_path
from nestsave.sharding import writing
from nestsave.sharding.exchange import Exchange
from nestsave.sharding.shares import Share, share_of
from nestsave.store import commit, places
from nestsave.store.local import Place
from nestsave.store.places import StorageOptions
from nestsave.store.reader import Reader
from nestsave.store.writer import Options
from nestsave.tree.select import Patterns

_STEM = "shard-"
_DATA_NAME = re.compile(rf"{_STEM}[0-9a-f]{{32}}\.nestdata")


def save_sharded(
    directory: str | os.PathLike[str],
    state: Any,
    *,
    select: Patterns | None = None,
    metadata: Mapping[Any, Any] | None = None,
    progress: Progress = None,
    timeout: float | None = None,
    storage_options: StorageOptions = None,
    **options: Any,
) -> None:
    """Write the state of all ranks to `directory`, replacing any checkpoint there in one step. Every rank calls it.

    Each rank writes its own pieces to its own file. It returns on every rank once the checkpoint is committed.

    Args:
        metadata: As in `save`. That of rank 0 is kept.
        timeout: The seconds to wait for another rank. By default the process group's timeout, or 30 minutes in JAX.
        options: Those of `save`.
    """
    if timeout is not None and not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    with pending.after_earlier_saves():
        exchange = Exchange(jobs.current(), timeout)
        with exchange.telling():
            check_path(directory, "save_sharded(directory, state)")
            place, checked = places.of(directory, storage_options), Options(**options)
        with about(place):
            with exchange.telling():
                share = share_of(state, select, metadata, exchange)
            write(place, share, checked, progress)


def write(directory: Place, share: Share, options: Options, progress: Progress) -> None:
    site = writing.Site(directory.join(ROOT), _STEM, options, progress)

    def leading(share: Share) -> None:
        directory.make_directory()
        with commit.locked(directory) as alone:
            commit.clear_leftovers(directory)
            try:
                writing.lead(share, site)
            finally:
                if alone:
                    _sweep(directory)

    writing.take_part(share, site, leading)


def _sweep(directory: Place) -> None:
    """Remove the data files of the checkpoint that was replaced, and those of failed saves."""
    names = set(directory.names())
    data = set(filter(_DATA_NAME.fullmatch, names))
    try:
        with Reader(directory.join(ROOT)) as reader:
            used = {file.name for file in reader.index.files}
    except FileNotFoundError:
        used = set()
    except (NestsaveError, OSError):  # its data files may be all that is left of it
        return
    data_files.remove_unnamed(directory, data - used, names - data - {ROOT})
