"""Peak memory beyond the tensors. Run as a program, this measures one call in a fresh process."""

import sys
from collections.abc import Callable
from typing import Any

import h5py  # noqa: F401  (its import is no part of a save's memory)
import numpy as np

import nestsave
from benchmarks.harness import Bench, forget_peak, in_new_process, resident, row

_COUNT = 1_000_000
STATES: dict[str, Callable[[], Any]] = {
    "one 2 GB tensor": lambda: np.random.default_rng(0).random((25_000, 20_000), np.float32),
    "one 2 GB tensor, transposed": lambda: STATES["one 2 GB tensor"]().T,
    "a million tiny tensors": lambda: {f"t{n}": np.ones(4, np.float32) for n in range(_COUNT)},
    "a million floats": lambda: [n / 3 for n in range(_COUNT)],
}


def memory(bench: Bench) -> None:
    path = bench.directory / "memory"
    for name in STATES:
        for compression in ("", "zstd") if "GB" in name else ("",):
            save, load = (in_new_process(__name__, action, name, path, compression) for action in ("save", "load"))
            unit, scale = ("MiB", 1 << 20) if "GB" in name else ("B a node", _COUNT)
            row(f"Extra memory, {name} {compression}", f"save {save / scale:.0f}, load {load / scale:.0f} {unit}")


def _measure(action: str, name: str, path: str, compression: str) -> int:
    state = STATES[name]() if action == "save" else None
    before = forget_peak()
    if action == "save":
        nestsave.save(path, state, compression=compression or None)
        return resident("VmHWM") - before
    state = nestsave.load(path)
    return resident("VmHWM") - (before + state.nbytes if isinstance(state, np.ndarray) else resident())


if __name__ == "__main__":
    print(_measure(*sys.argv[1:]))
