"""Time contenders in turns, and print each row with its ratio and its target."""

import gc
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path

OURS = "nestsave"
THREADS = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Bench:
    directory: Path
    repeats: int

    def medians(self, contenders: dict[str, Callable[[], float]], times: int = 1) -> dict[str, float]:
        """Each contender returns its own seconds."""
        names = list(contenders)
        seconds: dict[str, list[float]] = {name: [] for name in names}
        for turn in range(self.repeats * times):
            for name in rotated(names, turn):
                seconds[name].append(contenders[name]())
        return {name: statistics.median(found) for name, found in seconds.items()}

    def compare(
        self,
        work: str,
        contenders: dict[str, Callable[[], float]],
        floor: float,
        *,
        reference: Collection[str] = (),
        times: int = 1,
    ) -> None:
        """One row: our median against the fastest contender that is not only a reference."""
        found = self.medians(contenders, times)
        peer = min((name for name in found if name != OURS and name not in reference), key=found.__getitem__)
        ratio = found[peer] / found[OURS]
        others = ", ".join(f"{name} {seconds * 1e3:.4g}" for name, seconds in found.items() if name not in (OURS, peer))
        verdict = f"{ratio:.2f}x (floor {floor:g}x{'' if ratio >= floor else ', MISSED'})"
        row(work, f"{found[OURS] * 1e3:.4g} ms", f"{peer} {found[peer] * 1e3:.4g} ms", verdict, others)


def rotated(names: list[str], turn: int) -> list[str]:
    """The order for one turn, so that no contender always goes first."""
    return names[turn % len(names) :] + names[: turn % len(names)]


def row(*cells: str) -> None:
    print("| " + " | ".join((*cells, *[""] * (5 - len(cells)))) + " |", flush=True)


def timed(action: Callable[[], object]) -> float:
    gc.collect()
    start = time.perf_counter()
    result = action()
    seconds = time.perf_counter() - start
    del result  # freeing it is not part of the work
    return seconds


def in_new_process(module: str, *arguments: object) -> float:
    """The number that a module prints last."""
    result = subprocess.run([sys.executable, "-m", module, *map(str, arguments)], capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return float(result.stdout.split()[-1])


def resident(field: str = "VmRSS") -> int:
    """Bytes of this process in memory now, or with "VmHWM" at their peak."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) * 1024


def forget_peak() -> int:
    """Start a new peak from the resident bytes, which it returns."""
    Path("/proc/self/clear_refs").write_text("5")
    return resident()


def files(path: Path) -> list[Path]:
    return [file for file in path.rglob("*") if file.is_file()] if path.is_dir() else [path]


def sync(path: Path) -> None:
    """What a peer needs to be as durable as we are."""
    fsync(*files(path), path.parent)


def fsync(*paths: Path) -> None:
    for each in paths:
        descriptor = os.open(each, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def delete(path: Path) -> None:
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


def remove(path: Path, *, forget: bool = True) -> None:
    """Ready for a save. With `forget`, nestsave has to lay its file out as if for the first time."""
    if forget:
        from nestsave.store import layout  # the scripts of peers import this module, and must not pay for that

        layout.whole.cache_clear()
    """Delete, and leave the disk with nothing to do."""
    delete(path)
    os.sync()


def set_cache(path: Path, *, warm: bool) -> None:
    """Drop a file from the page cache, and maybe read it back in, so that no writer's leftovers count."""
    for each in files(path):
        with open(each, "rb", buffering=0) as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            while warm and file.read(1 << 20):
                pass
