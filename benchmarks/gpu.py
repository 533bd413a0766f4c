"""Saves from a GPU and loads onto it: 8 GB of bfloat16 in a transformer's shapes."""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import nestsave
from benchmarks.contenders import saves
from benchmarks.harness import OURS, Bench, row, timed

_WIDTH, _LAYERS = 4096, 20
_LOADS: dict[str, Callable[..., Any]] = {
    OURS: lambda path, **options: nestsave.load(path, device="cuda", **options),
    "safetensors": lambda path: safetensors.torch.load_file(path, device="cuda"),
    "torch.save": lambda path: torch.load(path, map_location="cuda"),
}


def _finished(action: Callable[..., Any], *arguments: Any, **options: Any) -> float:
    return timed(lambda: (action(*arguments, **options), torch.cuda.synchronize()))


def gpu(bench: Bench) -> None:
    if not torch.cuda.is_available():
        row("GPU", "not run: no CUDA device")
        return
    shapes = {"qkv": (3, 1), "out": (1, 1), "up": (4, 1), "down": (1, 4)}
    state = {
        f"{layer}.{name}": torch.randn(rows * _WIDTH, columns * _WIDTH, dtype=torch.bfloat16, device="cuda")
        for layer in range(_LAYERS)
        for name, (rows, columns) in shapes.items()
    }
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        for label, place in (("disk", bench), ("/dev/shm", Bench(Path(memory), bench.repeats))):
            floor = 1 if place is bench else 2
            place.compare(f"Save from the GPU, {label}", saves(place, _LOADS, state), floor)
            loads = {name: functools.partial(_finished, load, place.directory / name) for name, load in _LOADS.items()}
            place.compare(f"Load onto the GPU, {label}", loads, floor)
        path = Path(memory, OURS)
        for threads in (4, 8, 16, 32):
            save = _finished(nestsave.save, path, state, threads=threads)
            load = _finished(_LOADS[OURS], path, threads=threads)
            row(f"/dev/shm, {threads} threads, one run", f"save {save * 1e3:.0f} ms, load {load * 1e3:.0f} ms")
    host = torch.empty_like(state["0.up"], device="cpu").pin_memory()
    seconds = bench.medians({"copy": lambda: _finished(host.copy_, state["0.up"], non_blocking=True)})["copy"]
    row("Pinned copy from the GPU", f"{host.nbytes / seconds / 1e9:.1f} GB/s")
