"""Save a tree."""

import os
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from nestsave import collector, limits, pending
from nestsave.errors import UnsupportedTypeError, about
from nestsave.progress import Meter, Progress, metered
from nestsave.store import commit, names, places, plan, writer
from nestsave.store.header import Header
from nestsave.store.index import Block, Index
from nestsave.store.places import StorageOptions
from nestsave.store.writer import Options, Tables
from nestsave.tensors import libraries, staging
from nestsave.tensors.source import Source
from nestsave.tree import paths, tables
from nestsave.tree.erase import erase, raise_refusals
from nestsave.tree.nodes import PLAIN, TENSOR, Tree, Type, put, take
from nestsave.tree.paths import Paths
from nestsave.tree.select import Patterns
from nestsave.tree.select import select as selected

_NO_METADATA = erase({})


def save(
    path: str | os.PathLike[str],
    state: Any,
    *,
    select: Patterns | None = None,
    compression: str | None = None,
    level: int | None = None,
    chunk_bytes: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    durable: bool = True,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> None:
    """Write `state` to `path`, replacing any file there in one step.

    Args:
        select: Patterns for the paths to keep; the rest is left out.
        compression: `"zstd"`, or None.
        level: A zstd level from 1 to 22. The default is tuned for weights, and is faster than any of them.
        chunk_bytes: The largest block, which is the unit of checksums, compression and partial reads.
        metadata: A mapping of values without tensors, which `open` and `inspect` show.
        durable: Whether to wait until the file would survive a power cut.
        threads: How many threads move bytes.
        progress: False for no bar on a terminal, or a function of bytes done and bytes in all.
        storage_options: For a URL, the options of its fsspec file system.
    """
    check_path(path, "save(path, state)")
    options = Options(compression, level, chunk_bytes, durable, threads)
    with pending.after_earlier_saves(), about(place := places.of(path, storage_options)):
        write(place, collect(state, select, metadata), options, progress)


def check_path(path: Any, usage: str) -> None:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"the path must be a str or a PathLike, not {type(path).__name__}; the order is {usage}")


@dataclass(frozen=True)
class Contents:
    """All that goes into a file. The payload of a tensor node is a position in `sources`."""

    tree: Tree
    metadata: Tree
    sources: list[Source]

    @cached_property
    def _finder(self) -> Paths:
        return Paths(self.tree)

    @cached_property
    def _by_tensor(self) -> tuple[Any, Any]:
        numbers = self.tree.tensor_numbers()
        order = np.argsort(numbers, kind="stable")
        return np.array(self.tree.tensors)[order], numbers[order].searchsorted(np.arange(len(self.sources) + 1))

    def nodes(self, tensor: int) -> list[int]:
        nodes, firsts = self._by_tensor
        return nodes[firsts[tensor] : firsts[tensor + 1]].tolist()

    def paths(self, tensor: int) -> tuple[str, ...]:
        found = (self._finder.of(node, names.DEEPEST) for node in self.nodes(tensor)[: names.MOST])
        return tuple(map(paths.join, filter(None, found)))

    def planned(self, options: Options) -> plan.Plan:
        try:
            return plan.plan(self.sources, options.block_bytes, options.compression is not None)
        except plan.RefusedTensorError as error:
            raise type(error.reason)(f"cannot save {self.describe(error.tensor)}: {error.reason}") from None

    def describe(self, tensor: int) -> str:
        return self._finder.describe(self.nodes(tensor)[0], "the state")


def collect(state: Any, select: Patterns | None, metadata: Mapping[Any, Any] | None) -> Contents:
    return gather(selected(erase(state), select), erase_metadata(metadata))


def erase_metadata(metadata: Mapping[Any, Any] | None) -> Tree:
    if not isinstance(metadata, Mapping | None):
        raise TypeError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if not metadata:
        return _NO_METADATA
    tree = erase({"metadata": dict(metadata)})
    raise_refusals(tree)
    types = tree.types.copy()
    for node in tree.tensors:
        if type(tree.payloads[node]) not in (str, bytes):
            where = Paths(tree).describe(node)
            raise UnsupportedTypeError(f"{where} is a tensor; use .item() or .tolist(), or put it in the state")
        limits.check("the length of a value in the metadata", len(tree.payloads[node]), limits.TABLE_BYTES)
        types[node] = tree.schema.index(PLAIN)
    return Tree(tree.schema, types[1:], tree.payloads[1:])


@collector.paused()
def gather(tree: Tree, metadata: Tree) -> Contents:
    """Number the distinct tensors of an erased tree, and find their bytes."""
    raise_refusals(tree)
    payloads = tree.payloads.copy()
    sources: list[Source] = []
    kinds = dict.fromkeys(origin.kind for origin in tree.schema if origin.core == TENSOR)
    for library in kinds:
        own = (TENSOR, library)
        if not (nodes := tree.tensors if len(kinds) == 1 else tree.where(lambda origin: origin[:2] == own)):  # noqa: B023
            continue
        adapter, tensors = libraries.adapter(library), take(payloads, nodes)
        identities = adapter.identities(tensors)
        numbers: Any = range(len(sources), len(sources) + len(nodes))
        if len(set(identities)) < len(identities):
            distinct: dict[Hashable, Any] = dict(zip(identities, tensors))
            numbers = map(dict(zip(distinct, numbers)).__getitem__, identities)
            tensors = list(distinct.values())
        sources += adapter.sources(tensors)
        put(payloads, nodes, numbers)
    numbered = Tree(tree.schema, tree.types, payloads)
    return Contents(_with_libraries(numbered, sources) if libraries.DEFERRED in kinds else numbered, metadata, sources)


def _with_libraries(tree: Tree, sources: list[Any]) -> Tree:
    """Give each deferred tensor the type that it is to load as."""
    types, added = tree.types.copy(), dict[Type, int]()
    for node in tree.where(lambda origin: origin[:2] == (TENSOR, libraries.DEFERRED)):
        origin = tree.type(node)._replace(kind=sources[tree.payloads[node]].library)
        types[node] = added.setdefault(origin, len(tree.schema) + len(added))
    return Tree([*tree.schema, *added], types, tree.payloads)


def write(path: str | os.PathLike[str], contents: Contents, options: Options, progress: Progress) -> None:
    planned = contents.planned(options)
    index_of = partial(Index, planned.forms, planned.tensor_forms, planned.tensor_starts, files=[])
    encoded = Tables(*tables.encode(contents.tree, contents.metadata), index_of)
    with metered(progress, "Saving") as meter:
        write_file(path, planned.datasets, contents, encoded, options, meter)


def write_file(
    path: str | os.PathLike[str],
    datasets: list[plan.Dataset],
    contents: Contents,
    encoded: Tables,
    options: Options,
    meter: Meter,
) -> tuple[Header, list[Block]]:
    """Write and commit one file. The datasets take their names from `contents`."""
    if not (place := places.of(path)).is_local:
        options = replace(options, durable=False)  # the upload reads the scratch file back, best from the cache
    with staging.session(), commit.replacing(place, durable=options.durable, meter=meter) as file:
        return writer.write(file, datasets, contents.paths, encoded, options, meter)
