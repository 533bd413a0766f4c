"""Report how many bytes are done, to a callable or as a bar on the terminal."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Progress = Callable[[int, int], object] | bool | None
_QUIET_SECONDS = 1.0


class Meter:
    """Adds up the bytes that several threads finish. Reports never overlap and never go backwards."""

    def __init__(self, report: Callable[[int, int], object] | None = None) -> None:
        self._report = report
        self._lock = threading.Lock()
        self._done = self._total = 0

    def expect(self, count: int) -> None:
        self._total += count
        self.advance(0)

    def advance(self, count: int) -> None:
        if self._report is not None:
            with self._lock:
                self._done += count
                self._report(self._done, self._total)


class _Bar:
    def __init__(self, label: str) -> None:
        self._label = label
        self._due = time.monotonic() + _QUIET_SECONDS
        self._display: Any = None

    def __call__(self, done: int, total: int) -> None:
        if self._display is not None:
            self._display.update(self._display.task_ids[0], completed=done, total=total)
        elif done < total and time.monotonic() >= self._due:
            from rich import console, progress

            self._display = progress.Progress(
                self._label,
                progress.BarColumn(),
                progress.DownloadColumn(),
                progress.TransferSpeedColumn(),
                progress.TimeRemainingColumn(),
                console=console.Console(stderr=True),
                transient=True,
                redirect_stdout=False,
                redirect_stderr=False,
            )
            self._display.add_task("", completed=done, total=total)
            self._display.start()

    def close(self) -> None:
        if self._display is not None:
            self._display.stop()


@contextmanager
def metered(progress: Progress, label: str) -> Iterator[Meter]:
    if callable(progress):
        yield Meter(progress)
    elif progress is False or sys.stderr is None or not sys.stderr.isatty():
        yield Meter()
    else:
        bar = _Bar(label)
        try:
            yield Meter(bar)
        finally:
            bar.close()
