"""Write a step as a root file and data files, and remove the data files that no root names."""

import os
import re
from contextlib import suppress

import numpy as np

from nestsave import saving
from nestsave.errors import CorruptFileError
from nestsave.history.steps import Step
from nestsave.progress import Progress, metered
from nestsave.saving import Contents
from nestsave.store.index import BLOCK, Block, DataFile, Index
from nestsave.store.places import Place
from nestsave.store.plan import Dataset
from nestsave.store.reader import Reader
from nestsave.store.reuse import Reuser
from nestsave.store.writer import Options
from nestsave.tensors import staging
from nestsave.tree import tables
from nestsave.tree.erase import erase

_DATA_NAME = re.compile(r"data-([0-9]{8,})-[0-9a-f]{32}\.nestdata")


def write(
    step: Step,
    contents: Contents,
    options: Options,
    progress: Progress,
    *,
    reuser: Reuser,
    base: Step | None,
    kept: list[Step],
) -> None:
    """Refer to the blocks of `base` where they are unchanged. `kept` are the other steps that will stay."""
    planned, encoded = contents.planned(options), tables.encode(contents.tree, contents.metadata)
    live: dict[str, int] = {}
    for other in kept:
        # Each step uses a subset of the blocks that the one before it used in a file, so the largest use is the union.
        live |= {name: max(count, live.get(name, 0)) for name, count in other.usage.items()}

    def write_data(datasets: list[Dataset]) -> tuple[DataFile, list[Block]]:
        name = f"data-{step.number:08}-{os.urandom(16).hex()}.nestdata"
        with saving.writing(step.path.parent().join(name), datasets, contents, options, meter) as writer:
            blocks, no_tensors = writer.write_blocks(meter), np.empty(0, np.int64)
            index = Index([], no_tensors, no_tensors, np.array(blocks, BLOCK), [])
            written = writer.finish(*tables.encode(erase(None), saving.erase_metadata(None)), index)
        return DataFile(name, written.length, written.digest), blocks

    with metered(progress, "Saving") as meter, staging.session():
        index = reuser.index(planned, base.path if base else None, live, write_data, meter)
    with saving.writing(step.path, [], contents, options) as writer:
        writer.finish(*encoded, index)


def sweep(directory: Place, steps: list[Step]) -> None:
    names = set(directory.names())
    data = {name: int(match[1]) for name in names if (match := _DATA_NAME.fullmatch(name))}
    # What a damaged step wrote may be all that is left of it.
    damaged = {step.number for step in steps if step.sequence is None}
    unused = {name for name, number in data.items() if number not in damaged}.difference(*(s.usage for s in steps))
    # The user's own copy of a step is a root too.
    for name in names - data.keys() - {step.path.basename for step in steps} if unused else ():
        if (path := directory.join(name)).is_file():
            with suppress(CorruptFileError, FileNotFoundError, PermissionError), Reader(path) as reader:
                unused -= {file.name for file in reader.index.files}
    for name in unused:
        directory.join(name).remove()
