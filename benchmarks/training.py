"""Checkpoints of a training run: GPT-2 with its AdamW state."""

import functools
import itertools
import os
import warnings
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import nestsave
from benchmarks import models, peers
from benchmarks.harness import OURS, THREADS, Bench, remove, row, timed


def _state() -> dict[str, Any]:
    model = models.trained_gpt2()[0]
    return {name: parameter.detach() for name, parameter in model.named_parameters()} | models.adamw_moments()


def background(bench: Bench) -> None:
    import jax
    import orbax.checkpoint as ocp
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")
    state, path = _state(), bench.directory / "background"
    arrays, orbax = peers.as_numpy(state), ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler())
    on_device = jax.device_put(arrays)
    copies = {name: array.copy() for name, array in arrays.items()}

    def blocked(start: Any, finish: Any = lambda future: future.result()) -> float:
        started = []
        seconds = timed(lambda: started.append(start()))
        finish(started[0])
        remove(path)
        return seconds

    def copy() -> None:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(np.copyto, copies.values(), arrays.values()))

    contenders = {
        OURS: lambda: blocked(lambda: nestsave.save_async(path, state)),
        "torch DCP": lambda: blocked(lambda: dcp.async_save(state, checkpoint_id=path)),
        "Orbax": lambda: blocked(lambda: orbax.save(path, arrays), lambda _: orbax.wait_until_finished()),
        # JAX arrays on the CPU are immutable host memory, so this takes no snapshot.
        "Orbax, no copy": lambda: blocked(lambda: orbax.save(path, on_device), lambda _: orbax.wait_until_finished()),
        "memory copy": lambda: timed(copy),
    }
    for warm_up in contenders.values():
        warm_up()
    bench.compare("Loop blocked by a background save", contenders, 1.5, reference=("memory copy", "Orbax, no copy"))


def _bytes_in(directory: os.PathLike[str]) -> dict[str, int]:
    return {entry.name: entry.stat().st_size for entry in os.scandir(directory)}


def incremental(bench: Bench) -> None:
    state, steps = _state(), itertools.count()
    total, trained = sum(tensor.nbytes for tensor in state.values()), []
    for tensor in reversed(state.values()):
        if sum(each.nbytes for each in (tensor, *trained)) <= total / 100:
            trained.append(tensor)
    written = {}

    def step(name: str, history: nestsave.History) -> float:
        for tensor in trained:
            tensor += 1e-6
        before = _bytes_in(bench.directory / name)
        seconds = timed(lambda: history.save(next(steps), state))
        written[name] = sum(size for file, size in _bytes_in(bench.directory / name).items() if file not in before)
        return seconds

    contenders = {}
    for name in (OURS, "full save"):
        (bench.directory / name).mkdir()
        contenders[name] = functools.partial(
            step, name, nestsave.History(bench.directory / name, incremental=name == OURS)
        )
    contenders[OURS]()
    row("First incremental step, which verifies what it reuses", f"{contenders[OURS]() * 1e3:.0f} ms")
    bench.compare("Incremental step, 1% changed: time", contenders, 2)
    ours, full = written[OURS], written["full save"]
    row(
        "The same: bytes written",
        f"{ours / 1e6:.1f} MB",
        f"full save {full / 1e6:.0f} MB",
        f"{full / ours:.0f}x (floor 20x)",
    )
