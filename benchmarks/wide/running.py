"""Measure the rows of the catalogue, one input at a time."""

import functools
import gc
import re
import tempfile
import time
import traceback
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import Bench
from benchmarks.wide.case import Case
from benchmarks.wide.catalogue import INPUTS, JOBS, Input
from benchmarks.wide.race import race
from benchmarks.wide.report import Row


def plan(pattern: str, *, quick: bool) -> Iterator[tuple[Input, int, str, dict[str, str]]]:
    """Each input, count and library that has rows to run, with the job of each row by its name."""
    for each in INPUTS:
        for library, jobs in each.jobs.items():
            for count in each.quick if quick else each.full:
                named = {f"{job}: {each.label.format(count)}, {library}": job for job in jobs}
                if chosen := {name: job for name, job in named.items() if re.search(pattern, name)}:
                    yield each, count, library, chosen


def measure(bench: Bench, pattern: str, *, quick: bool) -> Iterator[Row]:
    """A row that fails has its error in place of figures, so that one failure does not cost the run."""
    for each, count, library, jobs in plan(pattern, quick=quick):
        with tempfile.TemporaryDirectory(dir=bench.directory) as scratch:
            make = functools.partial(each.make, count)
            case = Case(make, library, each.peers[library], Path(scratch), each.is_pytree, each.is_strided)
            for name, job in jobs.items():
                row, start = (
                    {"name": name, "job": job, "kind": each.label, "count": count, "library": library},
                    time.monotonic(),
                )
                try:
                    row |= race(JOBS[job](case), bench.repeats)
                except Exception as error:
                    traceback.print_exc()
                    row["error"] = repr(error)
                yield row | {"wall_seconds": time.monotonic() - start}
            del case
            gc.unfreeze()
