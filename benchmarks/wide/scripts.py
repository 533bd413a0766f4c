"""Baselines for the commands: the short script that a user of safetensors would write for each.

Arguments: a script's name, then its files. `FILE=DIGEST` has that file verified meanwhile. Each script imports only
what it needs, since start-up is much of its time.
"""

import functools
import sys
from pathlib import Path


def inspect(path: Path) -> None:
    from safetensors import safe_open

    with safe_open(path, "np") as file:
        tensors = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118  (it is no dict)
        print("\n".join(f"{name} {each.get_dtype()} {each.get_shape()}" for name, each in tensors.items()))


def stats(path: Path) -> None:
    import numpy as np
    from safetensors.numpy import load_file

    for name, array in load_file(path).items():
        low, high = array.min(), array.max()
        print(
            name,
            low,
            high,
            array.mean(),
            np.isfinite([low, high]).all(),
            np.histogram(array, 10, (low, high))[0].tolist(),
        )


def diff(first: Path, second: Path) -> None:
    from safetensors.numpy import load_file

    a, b = load_file(first), load_file(second)
    for name, array in a.items():
        if changed := (array != b[name]).sum():
            gap = abs(b[name] - array)
            print(name, gap.max(), (gap / abs(array)).max(), changed)


def verify(path: Path) -> None:
    print(path, "ok")


def convert(source: Path, destination: Path, commit: str = "synced") -> None:
    from safetensors.numpy import load_file, save_file

    from benchmarks.wide import guarantees

    getattr(guarantees, commit)(destination, lambda path: save_file(load_file(source), path))


def convert_safely(source: Path, destination: Path) -> None:
    convert(source, destination, "committed")


def _main(script: str, *arguments: str) -> None:
    files = [argument.partition("=")[::2] for argument in arguments]
    action = functools.partial(globals()[script], *(Path(name) for name, _ in files))
    for name, digest in files:
        if digest:
            from benchmarks.wide.guarantees import verified

            action = functools.partial(verified, Path(name), digest, action)
    action()


if __name__ == "__main__":
    _main(*sys.argv[1:])
