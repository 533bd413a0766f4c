"""What a target provides, and how the outcome of one input is judged."""

import io
import resource
import signal
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout, suppress
from functools import cached_property
from pathlib import Path
from random import Random
from typing import Any

import click

import nestsave
from nestsave.cli import main
from nestsave.text import plain
from tools.fuzz.mutation import mutated_bytes, mutated_value, parts

CPU_SECONDS = 10
MEMORY_BYTES = 512 << 20


class Target(ABC):
    """Inputs are bytes. `decode` and `encode` let mutations keep their structure."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @abstractmethod
    def seeds(self) -> list[bytes]: ...

    @abstractmethod
    def run(self, data: bytes) -> bool:
        """Use an input in every way, and say whether it was accepted. Whatever this raises is a finding."""

    def decode(self, data: bytes) -> Any:
        return data

    def encode(self, value: Any) -> bytes:
        return value

    @cached_property
    def _donors(self) -> list[Any]:
        return [part for seed in self.seeds() for _, part in parts(self.decode(seed))]

    def mutated(self, data: bytes, random: Random, fallback: Callable[[bytes, Random], bytes] = mutated_bytes) -> bytes:
        if random.random() < 0.8:
            with suppress(Exception):  # an earlier mutation broke the structure, or the encoding lacks this value
                if (value := self.decode(data)) is not data:
                    return self.encode(mutated_value(value, random, self._donors))
        return fallback(data, random)


def refusable() -> suppress:
    return suppress(nestsave.NestsaveError)


def command(name: str, *arguments: object) -> None:
    """Run a command without the handler that would turn a finding into a line of text."""
    found, out = main.commands[name], io.StringIO()
    with (
        redirect_stdout(out),
        redirect_stderr(out),
        suppress(nestsave.NestsaveError, click.exceptions.Exit, SystemExit),
        found.make_context(name, list(map(str, arguments))) as context,
    ):
        click.Command.invoke(found, context)
    assert "\x1b" not in out.getvalue(), "a terminal escape was printed"


class Hang(BaseException):
    """No `Exception`, or a parser would report it as damage."""


def _hang(*_: object) -> None:
    raise Hang(f"over {CPU_SECONDS} s")


@contextmanager
def _guarded() -> Iterator[None]:
    limits = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY_BYTES, limits[1]))
    signal.signal(signal.SIGPROF, _hang)
    signal.setitimer(signal.ITIMER_PROF, CPU_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_DATA, limits)


class Judge:
    """Runs inputs under caps on time and memory, and keeps the first input of each distinct finding."""

    def __init__(self, target: Target, findings: Path) -> None:
        self._target, self._findings = target, findings
        self.executions = self.accepted = 0
        self.found: set[str] = set()

    def __call__(self, data: bytes) -> bool:
        self.executions += 1
        try:
            with _guarded():
                accepted = self._target.run(data)
        except (Exception, Hang) as error:
            self._note(error, data)
            return False
        self.accepted += accepted
        return accepted

    def _note(self, error: BaseException, data: bytes) -> None:
        frames = traceback.extract_tb(error.__traceback__)
        last = next((frame for frame in reversed(frames) if "/nestsave/" in frame.filename), frames[-1])
        name = f"{type(error).__name__}-{Path(last.filename).stem}-{last.name.strip('<>')}"
        if name not in self.found:
            self.found.add(name)
            self._findings.mkdir(parents=True, exist_ok=True)
            (self._findings / name).write_bytes(data)
            lines = "".join(traceback.format_exception(error, limit=-6, chain=False)).split("\n")
            trace = "\n".join(plain(line, 300) for line in lines)
            print(f"finding: {self._findings / name}\n{trace[:3000]}", flush=True)
