"""Fuzz our parsers. A finding is an exception other than NestsaveError, a hang, or much memory for a small input."""

import argparse
import functools
import importlib
import json
import os
import pkgutil
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # nestsave must not be imported before atheris has instrumented it
    from tools.fuzz.target import Judge, Target

TABLES = ("schema", "nodes", "index")
FORMATS = {
    "safetensors": "Safetensors",
    "safetensors-index": "SafetensorsIndex",
    "jld2": "Jld2",
    "npz": "Npz",
    "mpk": "BurnRecord",
    "bpk": "BurnPack",
    "nx": "Nx",
    "flax": "Flax",
}
TARGETS = (*TABLES, *FORMATS)
_LONGEST = 64 << 10


def main() -> int:
    parser = argparse.ArgumentParser("python -m tools.fuzz", description=__doc__)
    parser.add_argument("targets", nargs="+", choices=(*TARGETS, "all"), metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=float, default=60, help="for each target")
    parser.add_argument("--blind", type=int, metavar="N", help="try N seeded mutations of each, without atheris")
    parser.add_argument("--replay", type=Path, nargs="+", metavar="FILE", help="run only these inputs")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--frameworks", action="store_true", help="also load torch's and JAX's kinds, which is slower")
    parser.add_argument("--keep", type=Path, default=Path(".fuzz"), help="the folder for the corpus and the findings")
    options = parser.parse_args()
    names = TARGETS if "all" in options.targets else options.targets
    guided = options.blind is None and not options.replay
    if guided and len(names) > 1:  # libFuzzer runs once in a process
        flags = [f"--{name}={getattr(options, name)}" for name in ("seconds", "seed", "keep")]
        flags += ["--frameworks"] * options.frameworks
        return max(abs(subprocess.call([sys.executable, "-m", "tools.fuzz", name, *flags])) for name in names)
    for framework in ("torch", "jax"):
        sys.modules[framework] = importlib.import_module(framework) if options.frameworks else None  # type: ignore
    warnings.simplefilter("ignore")
    if guided:
        _instrument()
    return max(_fuzz(name, options, guided) for name in names)


def _instrument() -> None:
    import atheris

    with atheris.instrument_imports(include=["nestsave"], enable_loader_override=False):
        for package in map(importlib.import_module, ("nestsave.cli", "nestsave.formats")):
            for module in pkgutil.iter_modules(package.__path__, f"{package.__name__}."):
                importlib.import_module(module.name)


def _fuzz(name: str, options: argparse.Namespace, guided: bool) -> int:
    from tools.fuzz import foreign, native
    from tools.fuzz.target import Judge

    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        target = native.Table(folder, name) if name in TABLES else getattr(foreign, FORMATS[name])(folder)
        judge, start = Judge(target, options.keep / name / "findings"), time.process_time()
        if options.replay:
            for path in options.replay:
                judge(path.read_bytes())
        elif guided:
            _guided(name, target, judge, options)
        else:
            _blind(target, judge, options.blind, Random(options.seed))
        return _report(name, judge, start)


def _report(name: str, judge: "Judge", start: float) -> int:
    facts = {"executions": judge.executions, "accepted": judge.accepted, "findings": sorted(judge.found)}
    print(json.dumps({"target": name, "cpu_seconds": round(time.process_time() - start, 1), **facts}), flush=True)
    return int(bool(judge.found))


def _blind(target: "Target", judge: "Judge", count: int, random: Random) -> None:
    """With no coverage to go by, build on the inputs that were accepted."""
    corpus = list(seeds := target.seeds())
    for seed in seeds:
        judge(seed)
    for _ in range(count):
        if judge(data := target.mutated(random.choice(random.choice([seeds, corpus])), random)):
            corpus.append(data)


def _guided(name: str, target: "Target", judge: "Judge", options: argparse.Namespace) -> None:
    import atheris

    def execute(data: bytes) -> None:
        judge(data)
        if time.monotonic() > deadline:  # libFuzzer would end the process with no word from us
            shutil.rmtree(target.folder)
            os._exit(_report(name, judge, start))

    def own_mutation(most: int, data: bytes, random: Random) -> bytes:
        return atheris.Mutate(data, random.choice([len(data) or most, most]))

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        random = Random(seed)
        if random.random() < 0.5:
            return target.mutated(data, random)[:most]
        return target.mutated(data, random, functools.partial(own_mutation, most))[:most]

    (corpus := options.keep / name / "corpus").mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(target.seeds()):
        (corpus / f"seed-{number}").write_bytes(seed)
    flags = {"seed": options.seed, "max_len": _LONGEST, "timeout": 60, "verbosity": 0, "rss_limit_mb": 4096}
    arguments = [*(f"-{flag}={value}" for flag, value in flags.items()), f"-artifact_prefix={corpus.parent}/"]
    atheris.Setup([sys.argv[0], str(corpus), *arguments], execute, custom_mutator=mutate)
    start, deadline = time.process_time(), time.monotonic() + options.seconds
    atheris.Fuzz()


if __name__ == "__main__":
    sys.exit(main())
