"""Contenders for the harness: saves and loads of one state in several formats."""

import functools
from collections.abc import Callable, Iterable
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import OURS, Bench, in_new_process, remove, set_cache, timed

Contenders = dict[str, Callable[[], float]]


def _each(bench: Bench, names: Iterable[str], measure: Callable[[str, Path], float]) -> Contenders:
    return {
        OURS if name.startswith(OURS) else name: functools.partial(measure, name, bench.directory / name)
        for name in names
    }


def saves(bench: Bench, names: Iterable[str], state: peers.State) -> Contenders:
    def measure(name: str, path: Path) -> float:
        remove(path)
        return peers.time_save(name, path, state)

    return _each(bench, names, measure)


def write_files(bench: Bench, names: Iterable[str], state: peers.State) -> None:
    for save in saves(bench, names, state).values():
        save()


def fresh_loads(bench: Bench, names: Iterable[str], *, warm: bool = True) -> Contenders:
    def measure(name: str, path: Path) -> float:
        set_cache(path, warm=warm)
        return in_new_process("benchmarks.peers", name, path)

    return _each(bench, names, measure)


def loads(bench: Bench, names: Iterable[str]) -> Contenders:
    return _each(bench, names, lambda name, path: timed(functools.partial(peers.FORMATS[name]().load, path)))
