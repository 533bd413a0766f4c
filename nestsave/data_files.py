"""Write a checkpoint as data files and a root that names them, and remove the data files that no root names."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import numpy as np

from nestsave import saving
from nestsave.errors import CorruptFileError
from nestsave.progress import Meter
from nestsave.saving import Contents
from nestsave.store.index import Block, DataFile, Index
from nestsave.store.local import Place
from nestsave.store.plan import Dataset
from nestsave.store.reader import Reader
from nestsave.store.writer import Options, Tables
from nestsave.tree import tables
from nestsave.tree.erase import erase


def write(
    place: Place, datasets: list[Dataset], contents: Contents, options: Options, meter: Meter
) -> tuple[DataFile, list[Block]]:
    no_tensors = np.empty(0, np.int64)
    index_of = partial(Index, [], no_tensors, no_tensors, files=[])
    encoded = Tables(*tables.encode(erase(None), saving.erase_metadata(None)), index_of)
    written, blocks = saving.write_file(place, datasets, contents, encoded, options, meter)
    return DataFile(place.basename, written.length, written.digest), blocks


def write_root(place: Place, contents: Contents, index: Index, options: Options) -> None:
    encoded = Tables(*tables.encode(contents.tree, contents.metadata), lambda _: index)
    saving.write_file(place, [], contents, encoded, options, Meter())


def remove_unnamed(directory: Place, unused: set[str], others: Iterable[str]) -> None:
    """Remove data files, except those that any of some other files names: the user's copy of a root is a root too."""
    for name in others if unused else ():
        if (path := directory.join(name)).is_file():
            with suppress(CorruptFileError, FileNotFoundError, PermissionError), Reader(path) as reader:
                unused = unused - {file.name for file in reader.index.files}
    for name in unused:
        directory.join(name).remove()
