"""Other checkpoint formats. Each is one module, imported when first used, with `read` and maybe `write`."""

import importlib
from typing import NamedTuple, cast

from nestsave.formats.interface import Adapter
from nestsave.store import identify
from nestsave.store.local import Place
from nestsave.text import plain

NESTSAVE = "nestsave"
SHARD_INDEX = ".safetensors.index.json"


class Format(NamedTuple):
    module: str
    extensions: tuple[str, ...] = ()  # of destinations


FORMATS = {
    identify.SAFETENSORS: Format("safetensors", (".safetensors", SHARD_INDEX)),
    identify.PYTORCH: Format("pytorch", (".pt", ".pth", ".bin", ".ckpt")),
    identify.NPZ: Format("npz", (".npz",)),
    identify.PLAIN_HDF5: Format("hdf5", (".h5", ".hdf5")),
    identify.FLAX: Format("flax"),
    identify.JLD2: Format("jld2"),
    identify.BURN_MPK: Format("burn"),
    identify.BURN_BPK: Format("burn"),
    identify.NX: Format("nx"),
}


def adapter(name: str) -> Adapter:
    return cast(Adapter, importlib.import_module(f"nestsave.formats.{FORMATS[name].module}"))


def of_source(place: Place) -> str:
    """A format by content. What is in no other format is left to nestsave's own reader, to read or to explain."""
    if place.is_directory():
        return identify.SAFETENSORS if identify.safetensors_in(place) else NESTSAVE
    if not place.is_file():
        return NESTSAVE
    name = identify.foreign_format(place.fetch(0, identify.SNIFFED_BYTES))
    return name if name in FORMATS else NESTSAVE


def of_destination(place: Place) -> str:
    known = {".nest": NESTSAVE} | {ending: name for name, entry in FORMATS.items() for ending in entry.extensions}
    for ending, name in known.items():
        if place.basename.lower().endswith(ending):
            return name
    raise ValueError(f"{plain(place.name)}: the extension names no format that can be written; use {', '.join(known)}")
