"""Plain saves and loads."""

import subprocess
import sys

import nestsave
from benchmarks import models
from benchmarks.contenders import fresh_loads, loads, saves, write_files
from benchmarks.harness import OURS, Bench, row, timed
from nestsave.store.reader import Reader
from tools.resnet import RESNET_152, resnet

PEERS = (OURS, "safetensors", "torch.save", "h5py", "pickle")
REFERENCES = ("Orbax", "torch DCP")


def save(bench: Bench) -> None:
    for model, floor in (("GPT-2", 1.5), ("SmolLM2", 1.5), ("ResNet-50", 1.2)):
        contenders = saves(bench, (*PEERS, *REFERENCES, "disk"), models.weights(model))
        bench.compare(f"Save {model}", contenders, floor, reference=(*REFERENCES, "disk"))


def load(bench: Bench) -> None:
    for model in ("GPT-2", "SmolLM2"):
        write_files(bench, (*PEERS, *REFERENCES), models.weights(model))
        bench.compare(f"Load {model}, warm", fresh_loads(bench, (*PEERS, *REFERENCES)), 1, reference=REFERENCES)


def cold(bench: Bench) -> None:
    for model in ("GPT-2", "SmolLM2"):
        write_files(bench, (*PEERS, "disk"), models.weights(model))
        bench.compare(f"Load {model}, cold", fresh_loads(bench, (*PEERS, "disk"), warm=False), 1, reference=["disk"])


def tiny(bench: Bench) -> None:
    # On 100,000 tensors h5py takes many seconds, so it runs only on 1,000.
    quick = (OURS, "safetensors.numpy", "pickle")
    for count, names, floor, times in ((100_000, quick, 3, 2), (1_000, (*quick, "h5py"), 1, 10)):
        bench.compare(f"Save {count:,} tiny tensors", saves(bench, names, models.tiny(count)), floor, times=times)
        bench.compare(f"Load {count:,} tiny tensors", loads(bench, names), floor, times=times)


def inspect(bench: Bench) -> None:
    path = bench.directory / "inspected"
    nestsave.save(path, models.weights("GPT-2"))
    command = [sys.executable, "-m", "nestsave", "inspect", str(path)]
    found = bench.medians({OURS: lambda: timed(lambda: subprocess.run(command, check=True, capture_output=True))})
    row("`inspect` GPT-2, whole command", f"{found[OURS] * 1e3:.0f} ms", "", "target 300 ms")
    for times in (1, 10):
        nestsave.save(path, resnet(tuple(count * times for count in RESNET_152), width=1))
        with Reader(path) as reader:
            row(f"Schema of ResNet-152, blocks × {times}", f"{len(reader.schema)} B", "", "at most 2,000 B")
