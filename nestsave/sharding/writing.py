"""The steps of a sharded save: describe, get a task, write a data file, report it; then rank 0 commits the root."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nestsave import data_files
from nestsave.errors import MismatchError, NestsaveError
from nestsave.progress import Progress, metered
from nestsave.saving import Contents
from nestsave.sharding.assembly import Assembly, receipt
from nestsave.sharding.shares import Share
from nestsave.sharding.union import Union
from nestsave.store.index import BLOCK, Block, DataFile, Index
from nestsave.store.local import Place
from nestsave.store.plan import Dataset
from nestsave.store.reuse import Reuser
from nestsave.store.writer import Options
from nestsave.tensors import staging
from nestsave.text import plain

_SUFFIX = ".nestdata"
_RANDOM_DIGITS = 24


@dataclass(frozen=True)
class Site:
    """Where and how a rank writes."""

    root: Place
    stem: str  # of data files. The rank, in 8 digits, and a random part follow it
    options: Options
    progress: Progress
    reuser: Reuser | None = None


def take_part(share: Share, site: Site, leading: Callable[[Share], None]) -> None:
    """Every rank calls this. On rank 0 it calls `leading`, which prepares the directory and calls `lead`."""
    exchange = share.exchange
    with exchange.telling():
        if exchange.rank:
            tasks, durable, base, kept = exchange.ask([site.root.basename, share.description(site.options.threads)])
            site = replace(site, options=replace(site.options, durable=durable))
            exchange.send(_write_pieces(share.assigned(tasks), site, base, kept))
        else:
            leading(share)
    exchange.finish()


def lead(share: Share, site: Site, base: str | None = None, kept: Mapping[str, int] = {}) -> None:
    """`base` names the root whose blocks may be reused, and `kept` is as the `Reuser` takes it."""
    exchange, directory = share.exchange, site.root.parent()
    names, descriptions = zip(*exchange.gather([site.root.basename, share.description(site.options.threads)]))
    for rank, name in enumerate(names):
        if name != site.root.basename:
            raise MismatchError(f"rank {rank} is saving {plain(name)}, and rank 0 {plain(site.root.basename)}")
    assembly = Assembly(Union(list(descriptions)), exchange.size)
    for rank in range(1, exchange.size):
        own = {name: count for name, count in kept.items() if _is_from(rank, name)}
        exchange.answer(rank, [assembly.tasks(rank), site.options.durable, base, own])
    try:
        written = _write_pieces(share.assigned(assembly.tasks(0)), site, base, kept)
    except Exception:
        exchange.drain()  # so that the sweep finds the files of the others
        raise
    index, visible = assembly.index(exchange.gather(written)), set(directory.names())
    for data in index.files:
        if data.name not in visible and not directory.join(data.name).exists():
            raise NestsaveError(f"rank 0 cannot see {data.name}; all ranks must save to one directory that they share")
    data_files.write_root(site.root, Contents(assembly.tree, share.metadata, []), index, site.options)


def _is_from(rank: int, name: str) -> bool:
    return name[: -len(_SUFFIX) - _RANDOM_DIGITS].endswith(f"{rank:08}")


def _write_pieces(share: Share, site: Site, base: str | None, kept: Mapping[str, int]) -> list[Any]:
    planned, rank, directory = share.planned(site.options), share.exchange.rank, site.root.parent()

    def write(datasets: list[Dataset]) -> tuple[DataFile, list[Block]]:
        name = f"{site.stem}{rank:08}{os.urandom(_RANDOM_DIGITS // 2).hex()}{_SUFFIX}"
        try:
            return data_files.write(directory.join(name), datasets, share, site.options, meter)
        except FileNotFoundError as error:
            error.strerror = f"{error.strerror}; all ranks must save to one directory that they share"
            raise

    with metered(site.progress if not rank or callable(site.progress) else False, "Saving") as meter, staging.session():
        if site.reuser is not None:
            # No two blocks of a root may overlap, so each rank keeps to the files that a rank of its number wrote.
            earlier = None if base is None else directory.join(base)
            return receipt(site.reuser.index(planned, earlier, kept, write, meter, lambda name: _is_from(rank, name)))
        data, blocks = write(planned.datasets) if planned.datasets else (None, [])
    table = np.array(blocks, BLOCK)
    table["file"] = 1
    return receipt(Index(planned.forms, planned.tensor_forms, planned.tensor_starts, table, [data] if data else []))
