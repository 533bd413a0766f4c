"""Convert a checkpoint from one format to another."""

import operator
import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from nestsave import collector, formats, pending, saving
from nestsave.describing.summary import Summary, Totals
from nestsave.formats.interface import Export
from nestsave.opening import Opened, opened
from nestsave.progress import Progress, metered
from nestsave.restoring.options import Matching, Rename
from nestsave.restoring.renaming import renamed
from nestsave.store import places, ranges
from nestsave.store.places import StorageOptions
from nestsave.store.writer import Options
from nestsave.tree import reshaping
from nestsave.tree.build import build
from nestsave.tree.nodes import Tree
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns

_SHARD_BYTES = 5_000_000_000


@dataclass(frozen=True)
class Conversion:
    """What `convert` wrote. Tied tensors count once."""

    source_format: str
    destination_format: str
    totals: Totals


def convert(
    source: str | os.PathLike[str],
    destination: str | os.PathLike[str],
    *,
    nest: bool = False,
    at: Path | None = None,
    select: Patterns | None = None,
    tensors_only: bool = False,
    rename: Rename = None,
    compression: str | None = None,
    level: int | None = None,
    chunk_bytes: int | None = None,
    shard_bytes: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    durable: bool = True,
    threads: int | None = None,
    progress: Progress = None,
    storage_options: StorageOptions = None,
) -> Conversion:
    """Stream a checkpoint into another file, replacing any file there in one step.

    The source's format is told from its content, and the destination's from its extension. The options from `nest`
    to `rename` apply in that order. The other options are those of `save`.

    Args:
        nest: Split dotted names, such as `encoder.0.weight`, into a tree.
        at: The path of the subtree to convert.
        select: Patterns for the paths to keep, from `at`.
        tensors_only: Leave out all that is not a tensor, such as settings that safetensors cannot hold.
        rename: Regular expressions with their replacements, applied in order, or a function of a path.
        shard_bytes: The size of a shard, for a destination that ends in `.safetensors.index.json`.
        metadata: Entries to add to the source's metadata.
        storage_options: For each URL. For two kinds of store, group them: `{"s3": {...}, "gs": {...}}`.
    """
    for path in (source, destination):
        saving.check_path(path, "convert(source, destination)")
    origin, place = places.of(source, storage_options), places.of(destination, storage_options)
    if threads is None and not origin.is_local:
        threads = ranges.REQUESTS  # each waits for the store
    name, is_index = place.name, place.basename.lower().endswith(formats.SHARD_INDEX)
    target, options = formats.of_destination(place), Options(compression, level, chunk_bytes, durable, threads)
    if target != formats.NESTSAVE and (compression, chunk_bytes) != (None, None):
        raise ValueError(f"compression and chunk_bytes are only for a .nest destination, not for {target}")
    if shard_bytes is not None and (operator.index(shard_bytes) < 1 or not is_index):
        raise ValueError(f"shard_bytes must be positive, and is only for a destination named *{formats.SHARD_INDEX}")
    Matching(rename)  # refuses what is no rule
    added = build(saving.erase_metadata(metadata), [])

    with pending.after_earlier_saves(), opened(origin) as found, found.explaining():
        tree = found.part(nest, at, select)
        found.require_readable(tree)
        if tensors_only:
            tree = reshaping.only_tensors(tree)
        if rename is not None:
            tree = reshaping.renamed(tree, lambda paths: renamed(paths, rename))
        merged = saving.erase_metadata(build(found.metadata_tree, []) | added) if added else found.metadata_tree
        contents = _contents(found, tree, merged)
        try:
            if target == formats.NESTSAVE:
                saving.write(place, contents, options, progress)
            else:
                with metered(progress, "Saving") as meter:
                    export = Export(place, contents, options, meter, shard_bytes or _SHARD_BYTES)
                    formats.adapter(target).write(export)
                for loss in export.losses:
                    warnings.warn(f"{name}: {loss}", stacklevel=2)
        except OSError as error:
            error.filename = error.filename or name
            raise
        return Conversion(found.format, target, Summary(Paths(tree), found.forms, 0).totals())


@collector.paused()
def _contents(found: Opened, tree: Tree, metadata: Tree) -> saving.Contents:
    """Only the tensors that are still in the tree, numbered anew."""
    payloads, numbers = tree.payloads.copy(), dict[int, int]()
    for node in tree.tensors:
        payloads[node] = numbers.setdefault(payloads[node], len(numbers))
    return saving.Contents(Tree(tree.schema, tree.types, payloads), metadata, list(map(found.source, numbers)))
