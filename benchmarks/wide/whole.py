"""Rows that save, load or convert a whole state."""

import functools
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import safetensors.torch

import nestsave
from benchmarks.harness import OURS
from benchmarks.peers import State, as_numpy
from benchmarks.wide import guarantees, states
from benchmarks.wide.case import Case, written_by
from benchmarks.wide.race import Contender

SAFETENSORS = "safetensors.numpy"


def _saves(case: Case, names: Iterable[str], again: bool = False) -> list[Contender]:
    """What these write is checked by the row that loads it."""
    saves = {name: functools.partial(case.format(name).save, state=case.state) for name in map(written_by, names)}
    return [case.writer(name, save, again=again) for name, save in saves.items()]


def _loads(case: Case, names: Iterable[str]) -> list[Contender]:
    return [case.reader(name, case.format(name).load) for name in names]


def _compressors(case: Case) -> tuple[str, ...]:
    return ("nestsave zstd", "pickle + zstd", *(["ZipNN"] if case.library == "torch" else []))


def save(case: Case) -> list[Contender]:
    return _saves(case, (OURS, *case.peers))


def save_again(case: Case) -> list[Contender]:
    return _saves(case, (OURS, *case.peers), again=True)


def load(case: Case) -> list[Contender]:
    return _loads(case, (OURS, *case.peers))


def compressed_save(case: Case) -> list[Contender]:
    return _saves(case, _compressors(case))


def compressed_load(case: Case) -> list[Contender]:
    return _loads(case, _compressors(case))


def save_sharded(case: Case) -> list[Contender]:
    write = functools.partial(nestsave.save_sharded, state=case.state)
    ours = case.writer(OURS, write, check=lambda _: case.equals(nestsave.load(case.output())))
    return [ours, *_saves(case, (*case.peers, *(["torch DCP"] if case.library == "torch" else [])))]


def _mapped(case: Case, path: Path) -> State:
    tensors = safetensors.torch.load_file(path)
    return tensors if case.library == "torch" else states.in_library(as_numpy(tensors), case.library)


def mmap_load(case: Case) -> list[Contender]:
    return [
        case.reader(OURS, lambda path: case.ready(nestsave.load(path, mmap=True))),
        case.reader(SAFETENSORS, functools.partial(_mapped, case), "safetensors mmap"),
        *_loads(case, case.peers),  # mapping costs more than reading where tensors are small
    ]


def load_like(case: Case) -> list[Contender]:
    def fitted(load: Any, path: Path) -> State:
        found = load(path)
        assert all(
            found[key].shape == like.shape and found[key].dtype == like.dtype for key, like in case.state.items()
        )
        return found

    ours = case.reader(OURS, lambda path: case.ready(nestsave.load(path, like=case.state)))
    if case.is_pytree:
        return [ours, *_loads(case, case.peers)]
    return [ours, *(case.reader(name, functools.partial(fitted, case.format(name).load)) for name in case.peers)]


def load_into(case: Case) -> list[Contender]:
    arrays = {key: np.zeros_like(array) for key, array in as_numpy(case.state).items()}
    target = states.in_library(arrays, case.library)
    copy = np.copyto if case.library == "numpy" else lambda tensor, source: tensor.copy_(source)

    def copied(load: Any, path: Path) -> None:
        for key, tensor in load(path).items():
            copy(target[key], tensor)

    def clear() -> None:
        for array in arrays.values():
            array.fill(0)

    reader = functools.partial(case.reader, before=clear, check=lambda _: case.equals(target))
    return [
        reader(OURS, lambda path: nestsave.load_into(path, target)),
        reader(SAFETENSORS, functools.partial(copied, functools.partial(_mapped, case)), "safetensors mmap + copy"),
        *(reader(name, functools.partial(copied, case.format(name).load), f"{name} + copy") for name in case.peers),
    ]


def verify(case: Case) -> list[Contender]:
    path, digest = case.file(OURS), case.digest(OURS)
    return [
        Contender(OURS, lambda: nestsave.verify(path), path=path),
        Contender("baseline: xxh3 of the file", lambda: guarantees.checksum(path), check=digest.__eq__, path=path),
    ]


def converted_equals(case: Case, suffix: str) -> bool:
    path = case.output(suffix)
    found = nestsave.load(path, to="numpy") if suffix == ".nest" else safetensors.numpy.load_file(path)
    return states.same(dict(found), as_numpy(case.state))


def convert(source: str, suffix: str, case: Case) -> list[Contender]:
    ours, theirs = case.file(source), case.file(SAFETENSORS)

    def rewrite(library: Any, path: Path) -> None:
        library.save_file(library.load_file(theirs), path)

    return [
        case.writer(
            OURS, lambda path: nestsave.convert(ours, path), suffix, check=lambda _: converted_equals(case, suffix)
        ),
        *(
            case.writer(
                f"baseline: {library.__name__} loads and saves",
                functools.partial(rewrite, library),
                ".safetensors",
                check=lambda _: converted_equals(case, ".safetensors"),
            )
            for library in (safetensors.numpy, safetensors.torch)
        ),
    ]
