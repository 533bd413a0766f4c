"""Run jobs on a few threads, stopping all of them at the first error."""

import collections
import operator
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Generic, TypeVar

from nestsave.tensors import memory
from nestsave.tensors.dtypes import Array

Job = TypeVar("Job")
JOB_BYTES = 2 << 20
_TINY_JOB = 16 << 10


def thread_count(threads: int | None, least: int = 4) -> int:
    """By default, enough to keep a disk busy on few cores, and few enough for their buffers to stay small."""
    if threads is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        return min(max(cores, least), max(least, 12))
    if operator.index(threads) < 1:
        raise ValueError(f"threads must be at least 1, not {threads}")
    return threads


def batches(jobs: Iterable[Job], size_of: Callable[[Job], int], most: int) -> Iterator[list[Job]]:
    """Neighbours whose sizes add up to at most `most`. A larger one is alone in its batch."""
    batch, total = list[Job](), 0
    for job in jobs:
        size = size_of(job)
        if batch and total + size > most:
            yield batch
            batch, total = [], 0
        batch.append(job)
        total += size
    if batch:
        yield batch


class Scratch(threading.local):
    """Byte buffers that each thread keeps from one job to the next, so that they stay in its cache."""

    def take(self, name: str, size: int) -> Array:
        buffer = vars(self).get(name)
        if buffer is None or len(buffer) < size:
            buffer = vars(self)[name] = memory.page_aligned(size)
        return buffer[:size]


class _StoppedError(Exception):
    """Another job failed."""


class Crew(Generic[Job]):
    """The calling thread and its helpers, who take jobs in order."""

    def __init__(self, jobs: Sequence[Job], threads: int) -> None:
        self._jobs = jobs
        self._threads = min(threads, len(jobs))
        self._numbers = iter(range(len(jobs)))
        self._turns: collections.Counter[str] = collections.Counter()
        self._changed = threading.Condition()
        self._errors: list[BaseException] = []
        self._helping = 0

    def run(self, work: Callable[[int, Job], None]) -> None:
        """Call `work(number, job)` for each job. This ends only after all helpers have, short of a second Ctrl-C."""
        helpers = []
        try:
            for _ in range(self._threads - 1):
                helper = threading.Thread(target=self._help, args=(work,), name="nestsave")
                try:
                    helper.start()
                except RuntimeError:  # the interpreter is exiting, or is out of threads
                    break
                helpers.append(helper)
            self._serve(work)
            self._join(helpers)
        except BaseException as error:
            self._fail(error)
            self._join(helpers)
        if self._errors:
            # A cycle through the traceback would keep every buffer until the next collection.
            del self._errors[1:]
            raise self._errors.pop()

    @contextmanager
    def turn(self, section: str, number: int) -> Iterator[None]:
        """A section that jobs pass one at a time, in their order. If one job enters it, all must."""
        with self._changed:
            self._changed.wait_for(lambda: self._turns[section] == number or self._errors)
        if self._errors:
            raise _StoppedError
        yield
        with self._changed:
            self._turns[section] += 1
            self._changed.notify_all()

    def _help(self, work: Callable[[int, Job], None]) -> None:
        with self._changed:
            self._helping += 1
        self._serve(work)
        with self._changed:
            self._helping -= 1
            self._changed.notify_all()

    def _join(self, helpers: list[threading.Thread]) -> None:
        # In Python 3.11, a Ctrl-C inside `join` marks the thread as ended while it still runs.
        if self._threads > 1:
            with self._changed:
                self._changed.wait_for(lambda: not self._helping)
        for helper in helpers:
            helper.join()

    def _serve(self, work: Callable[[int, Job], None]) -> None:
        try:
            while not self._errors and (number := next(self._numbers, None)) is not None:
                work(number, self._jobs[number])
        except BaseException as error:
            self._fail(error)

    def _fail(self, error: BaseException) -> None:
        with self._changed:
            self._errors.insert(0 if isinstance(error, KeyboardInterrupt) else len(self._errors), error)
            self._changed.notify_all()


def crew(jobs: list[Job], nbytes: int, threads: int | None = None) -> Crew[Job]:
    """Threads for jobs that have this many bytes in all. On tiny ones they would only fight over the interpreter."""
    return Crew(jobs, thread_count(threads) if nbytes >= len(jobs) * _TINY_JOB else 1)
