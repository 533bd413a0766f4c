"""Measure one row: nestsave and its peers take turns, and peers that cannot win drop out."""

import ctypes
import gc
import re
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.harness import OURS, files, forget_peak, resident, rotated

_LONG = 0.25  # seconds: a call this long needs no warm-up, and gets at most _LONG_REPEATS runs
_LONG_REPEATS = 3
_BRIEF = 0.01  # a row this brief is noisy and cheap, so it gets _BRIEF_TIMES as many runs
_BRIEF_TIMES = 4
_LIBC = ctypes.CDLL(None)


class Finished(NamedTuple):
    """What a contender returns if it ran in a process of its own."""

    output: str
    peak: int


@dataclass(frozen=True)
class Contender:
    """Only `run` or `same_work` is timed. With no `same_work`, `run` already does all that nestsave does."""

    name: str
    run: Callable[[], Any]
    same_work: Callable[[], Any] | None = None
    before: Callable[[], object] = lambda: None
    after: Callable[[Any], object] = lambda result: None
    check: Callable[[Any], bool] = lambda result: True
    path: Path | None = None


@dataclass
class _Runner:
    contender: Contender
    action: Callable[[], Any]
    seconds: list[float] = field(default_factory=list)
    peaks: list[int] = field(default_factory=list)
    file_bytes: int | None = None
    warm_up: float | None = None

    def run(self) -> None:
        contender = self.contender
        contender.before()
        gc.collect()
        _LIBC.malloc_trim(0)  # or one contender would reuse the pages that another has paid for
        base = forget_peak()
        start = time.perf_counter()
        result = self.action()
        seconds = time.perf_counter() - start
        contender.after(result)
        self.peaks.append(result.peak if isinstance(result, Finished) else max(resident("VmHWM") - base, 0))
        if self.warm_up is None:
            self.warm_up = seconds
            if not contender.check(result):
                raise AssertionError(f"{contender.name} gave a wrong result")
            if contender.path:
                self.file_bytes = sum(file.stat().st_size for file in files(contender.path))
            if seconds < _LONG:
                return
        self.seconds.append(seconds)

    @property
    def median(self) -> float:
        return statistics.median(self.seconds or [self.warm_up])

    def figures(self) -> dict[str, Any]:
        return {
            "name": self.contender.name,
            "seconds": self.median,
            "runs": len(self.seconds),
            "peak_bytes": max(self.peaks[1:] or self.peaks),
            "file_bytes": self.file_bytes,
        }


def _within(runners: list[_Runner], factor: float, slack: float) -> list[_Runner]:
    """Those whose best run is near the median of the leader, or for a safe peer of the leading safe one."""

    def limit(runner: _Runner) -> float:
        rivals = _safe(runners) if _safe([runner]) else runners
        return min(rival.median for rival in rivals) * factor + slack

    return [runner for runner in runners if min([runner.warm_up, *runner.seconds]) <= limit(runner)]


def _safe(runners: list[_Runner]) -> list[_Runner]:
    """The peers that can give our guarantees: they do the whole job, and run no code from the file."""
    return [runner for runner in runners if not re.search("pickle|^baseline", runner.contender.name)]


def race(contenders: list[Contender], repeats: int) -> dict[str, Any]:
    """The first contender is nestsave. Each one's first result is checked."""
    ours, *everyone = (_Runner(contender, contender.run) for contender in contenders)
    for runner in (ours, *everyone):
        runner.run()
    plain = _within(everyone, 2.5, 0.05)
    same = [_Runner(each.contender, work) if (work := each.contender.same_work) else each for each in plain]
    for runner in same:
        if runner.warm_up is None:
            runner.run()

    slowest = max(ours.median, min(runner.median for runner in same))
    if slowest > _LONG:
        repeats = min(repeats, _LONG_REPEATS)
    elif slowest < _BRIEF:
        repeats *= _BRIEF_TIMES
    for turn in range(repeats):
        for runner in rotated([ours, *plain, *same], turn):
            if len(runner.seconds) <= turn:
                runner.run()
        plain = _within(plain, 1.15, 0.001)
        # One slow run must not put out the same work of a peer that leads as it is.
        kept = {runner.contender.name for runner in (*plain, *_within(same, 1.15, 0.001))}
        same = [runner for runner in same if runner.contender.name in kept]
    return {
        OURS: ours.figures(),
        "as_is": min(plain, key=lambda runner: runner.median).figures(),
        "same_work": min(same, key=lambda runner: runner.median).figures(),
        "safe": min(_safe(same), key=lambda runner: runner.median).figures() if _safe(same) else None,
        "peers": [runner.figures() for runner in everyone],
    }
