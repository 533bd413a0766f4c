"""Valid vectors that the library writes. Each twin is the library's view of its file."""

import importlib
import tempfile
from functools import partial
from pathlib import Path

from tools.vectors.manifest import Made, Recipe

# The module, function and description of each. A module is imported only to make a vector, since some need frameworks.
_SAVES = {
    "numbers": ("layouts", "Common dtypes, a tie, a scalar, an empty tensor and metadata, with the HDF5 view."),
    "blocks": ("layouts", "A tensor in many blocks."),
    "pools": ("layouts", "300 small tensors that share blocks."),
    "zstd-pools": ("layouts", "Pools whose blocks are compressed and padded."),
    "zstd-chunks": ("layouts", "Chunks with each shuffle width, padded at the edge, and stored raw."),
    "history": ("layouts", "A step of an incremental History, which shares blocks with the others."),
    "sharded": ("ranks", "A checkpoint of two torch processes, with pieces and values for each rank."),
    "python-values": ("python_kinds", "Each builtin of the standard library, enums, names of code, and keys of those."),
    "python-containers": ("python_kinds", "The containers of the standard library, and classes of a program."),
    "python-long": ("python_kinds", "A string, bytes and a bytearray that are stored as tensors."),
    "python-axes": ("python_kinds", "The axes of ravel."),
    "numpy-kinds": ("python_kinds", "NumPy's subclasses, composite arrays, scalars and dtypes."),
    "generators": ("python_kinds", "The random generators of Python and NumPy."),
    "torch-kinds": ("torch_kinds", "Torch's tensors and values, and a module with its optimizer."),
    "jax-kinds": ("jax_kinds", "JAX's arrays and pytree nodes, and Flax's containers."),
}


def _make(name: str, module: str, about: str) -> Made:
    view = importlib.import_module("tools.vectors.view")
    save = getattr(importlib.import_module(f"tools.vectors.{module}"), name.replace("-", "_"))
    with tempfile.TemporaryDirectory() as temporary:
        directory, vectors = Path(temporary), {}
        save(directory / "root.nest")
        files = {path.name: path.read_bytes() for path in sorted(directory.glob("*.nest*"))}
        for root in sorted(directory.glob("*.nest")):
            files[f"{root.stem}.json"], features = view.twin_and_features(root)
            vectors[root.name] = {"about": about, "features": features}
    return Made(files, vectors)


RECIPES: dict[str, Recipe] = {f"valid/{name}": partial(_make, name, *entry) for name, entry in _SAVES.items()}
