"""Find out from a directory's files which steps it has, and in what order they were saved."""

import datetime
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.errors import CorruptFileError, about
from nestsave.packing import parsing, require
from nestsave.store import header, identify, ranges
from nestsave.store.index import Index
from nestsave.store.local import Place, Status
from nestsave.store.workers import Crew

KEY = "nestsave.history"  # of a step's record in its metadata
_NAME = re.compile(r"step-[0-9]{8,}\.nest")
_MARK_BYTES = 4
_RESCANS = 100
_REMEMBERED = 64  # earlier steps in a record, beside the damaged ones


def file_name(number: int) -> str:
    return f"step-{number:08}.nest"


@dataclass(frozen=True)
class Step:
    number: int
    path: Place
    mark: bytes  # the start of the file's digest
    modified: int
    sequence: int | None = None  # None if the file is too damaged to tell
    time: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    earlier: dict[int, bytes] = field(default_factory=dict)  # the marks of the steps that it found
    usage: dict[str, int] = field(default_factory=dict)  # bytes in each data file
    nbytes: int = 0
    replaceable: bool = True  # False if nothing in the file shows that it ever was a step


def record(number: int, metrics: dict[str, float], existing: list[Step]) -> dict[str, Any]:
    return {
        "step": number,
        "sequence": 1 + max((step.sequence or 0 for step in existing), default=0),
        "time": time.time(),
        "metrics": metrics,
        # A file too damaged to give its own place in the order can still be found here.
        "earlier": {
            step.number: step.mark
            for age, step in enumerate(reversed(existing))
            if age < _REMEMBERED or step.sequence is None
        },
    }


def usage(index: Index) -> dict[str, int]:
    stored = np.bincount(index.blocks["file"], index.blocks["stored"], len(index.files) + 1)
    return {data.name: int(count) for data, count in zip(index.files, stored[1:])}


class Scanner:
    """Opens only the files that have changed since it last looked."""

    def __init__(self, directory: Place) -> None:
        self._directory = directory
        self._known: dict[tuple[str, Status], Step | None] = {}

    def scan(self) -> list[Step]:
        """The steps, oldest first."""
        steps, listed = self._scan_once()
        # A running job may add one step and remove another during a scan, which hides both. Then the listing changes.
        for _ in range(_RESCANS):
            if steps and len(listed) == len(self._known) and not self._directory.is_local:
                break
            before, (steps, listed) = listed, self._scan_once()
            if before == listed:
                break
        return steps

    def _scan_once(self) -> tuple[list[Step], set[tuple[str, Status]]]:
        found, before = self._directory.files(_NAME).items(), self._known
        known = {key: before[key] for key in found if key in before and key[1].version is not None}

        def read(_: int, key: tuple[str, Status]) -> None:
            name, status = key
            if name == file_name(number := int(name.removeprefix("step-").removesuffix(".nest"))):
                with suppress(FileNotFoundError):  # a running job has just removed it
                    known[key] = _read(number, self._directory.join(name), status)

        Crew([key for key in found if key not in known], 1 if self._directory.is_local else ranges.REQUESTS).run(read)
        self._known = known
        return _ordered(filter(None, known.values())), set(found)


def _read(number: int, path: Place, status: Status) -> Step | None:
    """None for a file that History did not write under this name."""
    try:
        with Checkpoint(path) as checkpoint:
            found, reader = checkpoint.metadata().get(KEY), checkpoint.reader
    except CorruptFileError:
        head = path.fetch(0, identify.SNIFFED_BYTES)
        if identify.foreign_format(head):
            return None
        is_ours = header.MAGIC.startswith(head[: len(header.MAGIC)].rstrip(b"\0")) or identify.HDF5 in head
        return Step(number, path, header.digest_in(head)[:_MARK_BYTES], status.modified, replaceable=is_ours)
    if not isinstance(found, dict) or found.get("step") != number:
        return None
    with about(path), parsing("its record as a step"):
        numbers = (found["sequence"], found["time"], *found["metrics"].values())
        require(all(type(value) in (int, float) for value in numbers) and type(found["earlier"]) is dict, "wrong types")
        datetime.datetime.fromtimestamp(found["time"])
    used = usage(reader.index)
    return Step(
        number,
        path,
        reader.header.digest[:_MARK_BYTES],
        status.modified,
        **{name: found[name] for name in ("sequence", "time", "metrics", "earlier")},
        usage=used,
        nbytes=status.size + sum(used.values()),
    )


def _ordered(steps: Iterable[Step]) -> list[Step]:
    steps = sorted(steps, key=lambda step: (step.sequence or 0, step.number))
    if not steps or steps[-1].sequence is None:
        return steps
    newest = steps[-1]

    def may_be_newer(step: Step) -> bool:
        if step.sequence is not None:
            return False
        if step.number in newest.earlier and step.mark:
            return step.mark != newest.earlier[step.number]
        was_there = step.number in newest.earlier or len(newest.earlier) >= _REMEMBERED
        return not was_there or step.modified >= newest.modified

    return sorted(steps, key=may_be_newer)
