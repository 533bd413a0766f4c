"""Converting GPT-2 from safetensors. Run as a program, this measures one conversion's memory in a fresh process."""

import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import nestsave
from benchmarks.harness import OURS, Bench, in_new_process, remove, resident, row, set_cache, timed

_COPY = "`cp` and `sync`"
_COMMAND = "the command, with Python's start"


def convert(bench: Bench) -> None:
    from huggingface_hub import hf_hub_download

    from benchmarks.models import MODELS

    source, out = bench.directory / "gpt2.safetensors", bench.directory / "out.nest"
    # A copy that shares its blocks with the original would move no bytes.
    copy = ["sh", "-c", 'cp --reflink=never "$0" "$1" && sync "$1"']
    subprocess.run([*copy, hf_hub_download(MODELS["GPT-2"], "model.safetensors"), source], check=True)
    command = [sys.executable, "-m", "nestsave", "convert", source, out]
    actions: dict[str, Callable[[], object]] = {
        OURS: lambda: nestsave.convert(source, out),
        _COPY: lambda: subprocess.run([*copy, source, out], check=True),
        _COMMAND: lambda: subprocess.run(command, check=True, capture_output=True),
    }

    def seconds(name: str, warm: bool) -> float:
        remove(out)
        set_cache(source, warm=warm)
        return timed(actions[name])

    for label, warm in (("warm", True), ("cold", False)):
        contenders = {name: lambda name=name, warm=warm: seconds(name, warm) for name in actions}
        bench.compare(f"Convert GPT-2 from safetensors, {label}", contenders, round(1 / 1.5, 2), reference=[_COMMAND])
    peak = in_new_process(__name__, source, out)
    row("Peak memory of that whole process", f"{peak / 2**20:.0f} MiB", "", "(ceiling 256 MiB)")


if __name__ == "__main__":
    nestsave.convert(Path(sys.argv[1]), Path(sys.argv[2]))
    print(resident("VmHWM"))
