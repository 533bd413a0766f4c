"""Burn's records: named MessagePack (`.mpk`) and burnpack (`.bpk`)."""

import io
import os
import struct
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.formats import streams
from nestsave.formats.interface import Imported, decoding, in_natural_order, need, truncated
from nestsave.formats.messagepack import Document, owned
from nestsave.packing import require
from nestsave.store import identify

_PREFIX = struct.Struct("<4sHI")
_VERSION = 1
_ALIGNMENT = 256
_DTYPES = {
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("i", "int"), ("u", "uint")) for bits in (8, 16, 32, 64)},
    "f16": "float16",
    "f32": "float32",
    "f64": "float64",
    "flex32": "float32",
    "bf16": "bfloat16",
    "bool": "bool",
}


def read(path: str, resources: ExitStack) -> Imported:
    file = resources.enter_context(io.FileIO(path))
    if (prefix := file.read(_PREFIX.size)).startswith(b"NRUB"):
        with decoding(identify.BURN_BPK):
            return _read_pack(file, prefix)
    with decoding(identify.BURN_MPK):
        record = Document(streams.mapped(path), _Record().on_map).parse()
        return Imported(record["item"], dict(record["metadata"]))


def _dtype(name: Any) -> str | None:
    """From a `DType`, or from a Rust path such as `half::binary16::f16`."""
    if isinstance(name, dict):  # recent versions say how a Bool is stored
        return "bool" if name.get("Bool") in ("Native", "U8") else None
    return _DTYPES.get(name.rpartition(":")[2].lower())


class _Record:
    """Turns the maps of an `.mpk` file into tensors, from the inside out."""

    def __init__(self) -> None:
        self._settings: dict[str, Any] = {}

    def on_map(self, members: dict[Any, Any]) -> Any:
        keys = members.keys()
        if not self._settings:  # the first map to end is the file's metadata
            self._settings = members
        elif keys == {"id", "param"} and isinstance(members["id"], str):
            return members["param"]
        elif keys == {"bytes", "shape", "dtype"}:
            data = bytes(members["bytes"]) if isinstance(members["bytes"], list) else members["bytes"]
            return streams.in_memory(data, _dtype(members["dtype"]), members["shape"], members["dtype"])
        elif keys == {"value", "shape"} and isinstance(members["value"], list) and isinstance(members["shape"], list):
            return self._listed(members["value"], members["shape"])
        return {key: owned(value) for key, value in members.items()}

    def _listed(self, values: list[Any], shape: list[int]) -> Any:
        """Up to Burn 0.13, a tensor is a list of numbers, and half-precision floats are listed by their bits."""
        kind, original = type(values[0]) if values else float, self._settings["float"]
        if kind is int and _dtype(original) in ("float16", "bfloat16") and min(values) >= 0:
            return streams.in_memory(np.array(values, "<u2").tobytes(), _dtype(original), shape, original)
        original = {bool: "bool", int: self._settings["int"]}.get(kind, original)
        data = np.array(values, _dtype(original)).tobytes() if values else b""
        return streams.in_memory(data, _dtype(original), shape, original)


def _read_pack(file: io.FileIO, prefix: bytes) -> Imported:
    cbor2, size = need("cbor2", str(file.name)), os.fstat(file.fileno()).st_size
    _, version, length = _PREFIX.unpack(prefix)
    if version != _VERSION:
        raise UnsupportedTypeError(f"it has burnpack version {version}, and this release reads {_VERSION}; upgrade it")
    if (end := _PREFIX.size + length) > size:
        raise truncated(size, end)
    header, start = cbor2.loads(file.read(length)), end + -end % _ALIGNMENT
    require(_has_at_most(header, length), "its header repeats a value by reference")
    state = {}
    for name, entry in header["tensors"].items():
        (low, high), dtype = entry["data_offsets"], entry["dtype"]
        require(0 <= low <= high, f"{name} has impossible offsets")
        state[name] = streams.in_file(file, start + low, high - low, _dtype(dtype), entry["shape"], dtype)
    scalars = header.get("scalars") or {}
    require(state.keys().isdisjoint(scalars), "a scalar has the name of a tensor")
    return Imported(in_natural_order(state) | dict(scalars), dict(header.get("metadata") or {}))


def _has_at_most(header: Any, count: int) -> bool:
    """Each value takes a byte, except that CBOR can share one. So a few bytes could stand for a tree of any size."""
    values = [header]
    for value in values:
        if isinstance(value, Mapping):
            values += [*value, *value.values()]
        elif isinstance(value, list | tuple | set | frozenset):
            values += value
        if len(values) > count:
            return False
    return True
