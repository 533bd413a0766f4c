"""One input in one library, with its files and the peers that can hold it."""

import functools
import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import numpy as np

from benchmarks.harness import OURS, remove, set_cache
from benchmarks.peers import FORMATS, Format, State, as_numpy
from benchmarks.wide import guarantees, states
from benchmarks.wide.race import Contender

UNCHAINED = "baseline: pickle of the levels as a flat list"
_RETURN_TORCH = ("safetensors", "safetensors pread", "torch.save", "torch DCP", "ZipNN")
_HAVE_CHECKSUMS = ("np.savez",)
_CROWDED = 2 << 30  # files this large push each other out of the page cache


def written_by(name: str) -> str:
    """Some formats differ from another only in how they load."""
    return name.removesuffix(" pread").removesuffix(" mmap")


def _contiguous(state: State, name: str) -> State:
    """safetensors takes only tensors in C order."""
    if name.startswith("safetensors.numpy"):
        return {key: array if array.flags.c_contiguous else np.array(array, order="C") for key, array in state.items()}
    return {key: tensor.contiguous() for key, tensor in state.items()}


@dataclass
class Case:
    make: Callable[[], Any]
    library: str
    peers: tuple[str, ...]
    directory: Path
    is_pytree: bool = False
    is_strided: bool = False
    _digests: dict[str, str] = field(default_factory=dict)

    @functools.cached_property
    def state(self) -> Any:
        state = self.make()
        state = state if self.is_pytree else states.in_library(state, self.library)
        gc.collect()
        gc.freeze()  # so that the collection before each run need not walk the input and the frameworks
        return state

    def equals(self, found: Any) -> bool:
        return states.same(found, self.state)

    def format(self, name: str) -> Format:
        """A format that takes and returns this input's own types. A peer is given a pytree's structure for nothing."""
        if name == UNCHAINED:
            save, load = FORMATS["pickle"]()
            return Format(
                lambda path, state: save(path, states.unchained(state)), lambda path: states.chained(load(path))
            )
        save, load = FORMATS[name]()
        if name.startswith(OURS):
            return Format(save, lambda path: self.ready(load(path)))
        structure = jax.tree.structure(self.state) if self.is_pytree else None

        def save_own(path: Path, state: Any) -> None:
            if structure:
                state = {str(number): leaf for number, leaf in enumerate(jax.tree.leaves(state))}
            if name.startswith("safetensors.numpy"):
                state = as_numpy(state)
            save(path, _contiguous(state, name) if self.is_strided and name.startswith("safetensors") else state)

        def load_own(path: Path) -> Any:
            state = load(path) if name in _RETURN_TORCH else states.in_library(load(path), self.library)
            return structure.unflatten(state[str(number)] for number in range(len(state))) if structure else state

        return Format(save_own, load_own)

    def ready(self, result: Any) -> Any:
        return jax.block_until_ready(result) if self.library == "jax" else result

    def file(self, name: str) -> Path:
        """The input as a format saves it, in the page cache."""
        name = written_by(name)
        path = self.directory / name
        if name not in self._digests:
            guarantees.synced(path, functools.partial(self.format(name).save, state=self.state))
            set_cache(path, warm=True)
            self._digests[name] = guarantees.checksum(path)
        return path

    def digest(self, name: str) -> str:
        self.file(name)
        return self._digests[written_by(name)]

    def reader(self, name: str, read: Callable[[Path], Any], label: str = "", **options: Any) -> Contender:
        """A contender that reads all of a format's file, and by default returns the input."""
        path = self.file(name)
        run = functools.partial(read, path)
        is_verified = name.startswith(OURS) or name in _HAVE_CHECKSUMS
        same_work = None if is_verified else functools.partial(guarantees.verified, path, self.digest(name), run)
        if path.stat().st_size > _CROWDED:
            options.setdefault("before", lambda: guarantees.checksum(path))
        return Contender(label or name, run, same_work, path=path, **{"check": self.equals} | options)

    def writer(
        self, name: str, write: Callable[[Path], object], suffix: str = "", again: bool = False, **options: Any
    ) -> Contender:
        """A contender that writes durably to a path where nothing is. Unless `again`, it has not saved this before."""
        path = self.output(suffix)
        run, same_work = functools.partial(write, path), None
        if not name.startswith(OURS):
            run = functools.partial(guarantees.synced, path, write)
            same_work = functools.partial(guarantees.committed, path, write, has_checksum=name in _HAVE_CHECKSUMS)
        return Contender(name, run, same_work, before=lambda: remove(path, forget=not again), path=path, **options)

    def output(self, suffix: str = "") -> Path:
        return self.directory / f"output{suffix}"
