"""Write a checkpoint as data files and a root that names them, and remove the data files that no root names."""

from collections.abc import Iterable
from contextlib import suppress

import numpy as np

from nestsave import saving
from nestsave.errors import CorruptFileError
from nestsave.progress import Meter
from nestsave.saving import Contents
from nestsave.store.index import BLOCK, Block, DataFile, Index
from nestsave.store.local import Place
from nestsave.store.plan import Dataset
from nestsave.store.reader import Reader
from nestsave.store.writer import Options
from nestsave.tree import tables
from nestsave.tree.erase import erase


def write(
    place: Place, datasets: list[Dataset], contents: Contents, options: Options, meter: Meter
) -> tuple[DataFile, list[Block]]:
    with saving.writing(place, datasets, contents, options, meter) as writer:
        blocks, no_tensors = writer.write_blocks(meter), np.empty(0, np.int64)
        index = Index([], no_tensors, no_tensors, np.array(blocks, BLOCK), [])
        written = writer.finish(*tables.encode(erase(None), saving.erase_metadata(None)), index)
    return DataFile(place.basename, written.length, written.digest), blocks


def write_root(place: Place, contents: Contents, index: Index, options: Options) -> None:
    with saving.writing(place, [], contents, options) as writer:
        writer.finish(*tables.encode(contents.tree, contents.metadata), index)


def remove_unnamed(directory: Place, unused: set[str], others: Iterable[str]) -> None:
    """Remove data files, except those that any of some other files names: the user's copy of a root is a root too."""
    for name in others if unused else ():
        if (path := directory.join(name)).is_file():
            with suppress(CorruptFileError, FileNotFoundError, PermissionError), Reader(path) as reader:
                unused = unused - {file.name for file in reader.index.files}
    for name in unused:
        directory.join(name).remove()
