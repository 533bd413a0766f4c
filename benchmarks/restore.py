"""Restores into a live model. Run as a program, this measures the extra memory of one in a fresh process."""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open
from safetensors.torch import save_file

import nestsave
from benchmarks import models
from benchmarks.harness import OURS, Bench, forget_peak, in_new_process, resident, row, set_cache, timed


def _gpt2() -> Any:
    from transformers import AutoConfig, AutoModel

    return AutoModel.from_config(AutoConfig.from_pretrained(models.MODELS["GPT-2"]))


def _safetensors(path: Path, model: Any) -> None:
    with safe_open(path, "pt") as file:
        for name, tensor in model.state_dict().items():
            tensor.copy_(file.get_tensor(name))


def restore(bench: Bench) -> None:
    model, weights = _gpt2(), models.weights("GPT-2")
    state = {name: weights[name] for name in model.state_dict()}
    ours, safe, pickled = (bench.directory / name for name in ("nest", "safetensors", "pt"))
    nestsave.save(ours, state)
    save_file(state, safe)
    torch.save(state, pickled)
    for path in (ours, safe, pickled):
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        set_cache(path, warm=True)
    peers = {
        "safetensors mmap + copy_": (lambda: _safetensors(safe, model), 0.85),
        "torch.load + load_state_dict": (lambda: model.load_state_dict(torch.load(pickled)), 3),
    }
    for name, (action, floor) in peers.items():
        actions = {OURS: lambda: nestsave.load_into(ours, model), name: action}
        contenders = {each: functools.partial(timed, action) for each, action in actions.items()}
        bench.compare("`load_into` GPT-2, verified", contenders, floor, times=2)
    row("Extra memory, `load_into` GPT-2", f"{in_new_process(__name__, ours) / (1 << 20):.1f} MiB", "", "under 64 MiB")


def matching(bench: Bench) -> None:
    path, counts = bench.directory / "matched", (10_000, 100_000)
    rename = {"^module/": "", "/kernel$": "/weight"}
    found: dict[str, list[float]] = {}
    for count in counts:
        nestsave.save(path, {f"module.h.{n}.kernel": np.zeros(4, np.float32) for n in range(count)})
        target = {"h": [{"weight": np.zeros(4, np.float32)} for _ in range(count)]}
        works = {
            "Match paths, with two renames": functools.partial(_report, path, target, rename),
            "Report as many missing and unexpected": functools.partial(_report, path, target, None),
        }
        medians = bench.medians({work: functools.partial(timed, action) for work, action in works.items()})
        for work, seconds in medians.items():
            found.setdefault(work, []).append(seconds)
    for work, (few, many) in found.items():
        growth = f"{many / few:.1f}x the time for 10x the paths"
        row(f"{work}, {counts[1]:,}", f"{many * 1e3:.0f} ms", f"{counts[0]:,}: {few * 1e3:.0f} ms", growth)


def _report(path: Path, target: Any, rename: Any) -> str:
    return str(nestsave.compare(path, target, rename=rename))


if __name__ == "__main__":
    gpt2 = _gpt2()
    before = forget_peak()
    nestsave.load_into(sys.argv[1], gpt2)
    print(resident("VmHWM") - before)
