"""Write a step as a root file and data files, and remove the data files that no root names."""

import os
import re

from nestsave import data_files
from nestsave.history.steps import Step
from nestsave.progress import Progress, metered
from nestsave.saving import Contents
from nestsave.store.index import Block, DataFile
from nestsave.store.local import Place
from nestsave.store.plan import Dataset
from nestsave.store.reuse import Reuser
from nestsave.store.writer import Options
from nestsave.tensors import staging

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
    planned = contents.planned(options)

    def write_data(datasets: list[Dataset]) -> tuple[DataFile, list[Block]]:
        name = f"{stem(step)}{os.urandom(16).hex()}.nestdata"
        return data_files.write(step.path.parent().join(name), datasets, contents, options, meter)

    with metered(progress, "Saving") as meter, staging.session():
        index = reuser.index(planned, base.path if base else None, usage(kept), write_data, meter)
    data_files.write_root(step.path, contents, index, options)


def stem(step: Step) -> str:
    """The start of the names of a step's data files."""
    return f"data-{step.number:08}-"


def usage(steps: list[Step]) -> dict[str, int]:
    """The bytes that some steps use of each data file."""
    live: dict[str, int] = {}
    for step in steps:
        # Each step uses a subset of the blocks that the one before it used in a file, so the largest use is the union.
        live |= {name: max(count, live.get(name, 0)) for name, count in step.usage.items()}
    return live


def sweep(directory: Place, steps: list[Step]) -> None:
    names = set(directory.names())
    data = {name: int(match[1]) for name in names if (match := _DATA_NAME.fullmatch(name))}
    # What a damaged step wrote may be all that is left of it.
    damaged = {step.number for step in steps if step.sequence is None}
    unused = {name for name, number in data.items() if number not in damaged}.difference(*(s.usage for s in steps))
    data_files.remove_unnamed(directory, unused, names - data.keys() - {step.path.basename for step in steps})
