"""Save, inspect and reload the ResNet-152 tree, with no download and no framework."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nestsave
from tools.resnet import resnet


def main() -> None:
    state = resnet()
    with tempfile.TemporaryDirectory() as directory:
        path, again = Path(directory, "resnet152.nest"), Path(directory, "again.nest")
        start = time.perf_counter()
        nestsave.save(path, state, metadata={"model": "ResNet-152"})
        print(f"Saved in {time.perf_counter() - start:.2f} s.\n\n$ nestsave inspect {path.name}", flush=True)
        subprocess.run([sys.executable, "-m", "nestsave", "inspect", path.name], cwd=directory, check=True)
        start = time.perf_counter()
        loaded = nestsave.load(path)
        print(f"\nLoaded and verified in {time.perf_counter() - start:.2f} s.")
        nestsave.save(again, loaded, metadata={"model": "ResNet-152"})
        if type(loaded) is not type(state) or again.read_bytes() != path.read_bytes():
            sys.exit("The loaded tree differs from the saved one.")
        print("The loaded tree has the same types and bits: saving it again gives the same file.")


if __name__ == "__main__":
    main()
