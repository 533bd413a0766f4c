"""Rows that read a part of a file. To do the same work, a peer hashes only the bytes that it returns."""

import fnmatch
from collections.abc import Callable
from typing import Any

import h5py
import numpy as np
import xxhash
from safetensors import safe_open

import nestsave
from benchmarks.harness import OURS
from benchmarks.peers import State, as_numpy
from benchmarks.wide import states
from benchmarks.wide.case import Case
from benchmarks.wide.race import Contender
from benchmarks.wide.whole import SAFETENSORS

_PATTERN = "*layer*1.*"


def _digests(arrays: State) -> list[bytes]:
    return [xxhash.xxh3_128_digest(array) for array in arrays.values()]


def _row(
    case: Case,
    ours: Callable[[Any], State],
    choose: Callable[[Any], list[str]],
    library: str,
    rows: slice | None = None,
) -> list[Contender]:
    """`choose` picks the names to read from a function that lists them all."""
    whole = as_numpy(case.state)
    arrays = {name: whole[name][rows or ...] for name in sorted(choose(whole.keys))}
    digests, expected = _digests(arrays), states.in_library(arrays, library)

    def from_safetensors(path: Any) -> State:
        with safe_open(path, "np") as file:
            return {
                name: file.get_slice(name)[rows] if rows else file.get_tensor(name)
                for name in sorted(choose(file.keys))
            }

    def from_mapping(path: Any) -> State:
        with safe_open(path, "pt") as file:
            return {name: file.get_tensor(name).numpy()[rows or ...].copy() for name in sorted(choose(file.keys))}

    def from_h5py(path: Any) -> State:
        with h5py.File(path) as file:
            return {name: file[name][rows or ...] for name in sorted(choose(file.keys))}

    def check(found: State) -> bool:
        return states.same(found, expected)

    def peer(name: str, read: Callable[[Any], State]) -> Contender:
        path = case.file(name)

        def verified() -> State:
            found = read(path)
            assert _digests(found) == digests
            return states.in_library(found, library)

        return Contender(name, lambda: states.in_library(read(path), library), verified, check=check, path=path)

    path = case.file(OURS)
    return [
        Contender(OURS, lambda: case.ready(ours(path)), check=check, path=path),
        peer(SAFETENSORS, from_safetensors),
        peer("safetensors.numpy mmap", from_mapping),
        peer("h5py", from_h5py),
    ]


def _by_size(case: Case) -> list[str]:
    return sorted(case.state, key=lambda name: case.state[name].nbytes)


def _opened(case: Case, name: str, rows: slice | None) -> list[Contender]:
    def read(path: Any) -> State:
        with nestsave.open(path) as file:
            return {name: file[name][rows] if rows else np.asarray(file[name])}

    return _row(case, read, lambda _: [name], "numpy", rows)


def one_tensor(case: Case) -> list[Contender]:
    names = _by_size(case)
    return _opened(case, names[len(names) // 2], None)


def one_slice(case: Case) -> list[Contender]:
    name = _by_size(case)[-1]
    length = len(case.state[name])
    return _opened(case, name, slice(length // 4, length // 2))


def at(case: Case) -> list[Contender]:
    name = _by_size(case)[-1]
    return _row(case, lambda path: {name: nestsave.load(path, at=name)}, lambda _: [name], case.library)


def select(case: Case) -> list[Contender]:
    return _row(
        case,
        lambda path: nestsave.load(path, select=_PATTERN),
        lambda keys: fnmatch.filter(keys(), _PATTERN),
        case.library,
    )


def compare(case: Case) -> list[Contender]:
    ours, theirs = case.file(OURS), case.file(SAFETENSORS)
    dtypes = {"F32": np.dtype("float32"), "I64": np.dtype("int64")}
    like = as_numpy(case.state)

    def fits() -> bool:
        with safe_open(theirs, "np") as file:
            found = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
            layouts = {name: (dtypes[each.get_dtype()], tuple(each.get_shape())) for name, each in found.items()}
        return layouts == {name: (array.dtype, array.shape) for name, array in like.items()}

    return [
        Contender(
            OURS, lambda: nestsave.compare(ours, like), check=lambda report: len(report.loaded) == len(like), path=ours
        ),
        Contender("baseline: safetensors' header against the shapes", fits, check=bool, path=theirs),
    ]
