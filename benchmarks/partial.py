"""Compression, memory maps and partial reads."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open

import nestsave
from benchmarks import models
from benchmarks.contenders import fresh_loads, saves, write_files
from benchmarks.harness import OURS, Bench, row, timed


def compression(bench: Bench) -> None:
    names = ("nestsave zstd", "ZipNN")
    for model in ("GPT-2", "SmolLM2", "ResNet-50", "AdamW moments"):
        state = models.weights(model) if model in models.MODELS else models.adamw_moments()
        bench.compare(f"Compressed save, {model}", saves(bench, names, state), 1.25)
        bench.compare(f"Compressed load, {model}", fresh_loads(bench, names), 1.1)
        raw = sum(tensor.nbytes for tensor in state.values())
        ours, theirs = ((bench.directory / name).stat().st_size / raw for name in names)
        row(
            f"Compressed size, {model}", f"{ours:.4f}", f"ZipNN {theirs:.4f}", f"{ours / theirs - 1:+.1%} (floor +1.5%)"
        )


def _ours(path: Path, name: str) -> Any:
    with nestsave.open(path) as file:
        return np.asarray(file[name])


def _theirs(path: Path, name: str) -> Any:
    with safe_open(path, "np") as file:
        return np.array(file.get_tensor(name))


def partial(bench: Bench) -> None:
    names = ("nestsave mmap", "safetensors")
    for name in (*names, "nestsave zstd"):
        write_files(bench, [name], models.weights("GPT-2"))
    bench.compare("Verified `mmap=True` load of GPT-2", fresh_loads(bench, names), 2)

    plain, safe, packed = (bench.directory / name for name in (*names, "nestsave zstd"))
    small = "h.5.ln_1.weight"
    found = bench.medians(
        {
            OURS: lambda: timed(lambda: _ours(plain, small)),
            "safetensors": lambda: timed(lambda: _theirs(safe, small)),
        },
        times=10,
    )
    ours, theirs = (seconds * 1e3 for seconds in found.values())
    row(
        "Open GPT-2, read 3 kB", f"{ours:.2f} ms", f"safetensors {theirs:.2f} ms", f"{ours - theirs:+.2f} ms (floor +1)"
    )

    for label, path in (("plain", plain), ("compressed", packed)):
        file = nestsave.open(path)
        reads = {OURS: slice(20_000, 20_000 + 50_257 // 8), "all rows": slice(None)}
        contenders = {
            name: functools.partial(timed, functools.partial(file["wte.weight"].__getitem__, rows))
            for name, rows in reads.items()
        }
        bench.compare(f"1/8 of GPT-2's embedding, {label}", contenders, 4, times=3)
        file.close()
