"""safetensors: one file, or a Hugging Face folder of shards with an index.

The library validates a file and describes its tensors. It moves only whole tensors, so our threads move the bytes.
"""

import functools
import io
import json
import math
import os
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np

from nestsave.errors import CorruptFileError, NestsaveError, UnsupportedTypeError
from nestsave.formats import SHARD_INDEX, exporting, streams
from nestsave.formats.exporting import Leaf
from nestsave.formats.interface import (
    AGAIN,
    Export,
    Imported,
    cause,
    damaged,
    decoding,
    in_natural_order,
    need,
    truncated,
)
from nestsave.packing import require
from nestsave.store import files, identify
from nestsave.store.local import Place
from nestsave.tensors import dtypes
from nestsave.tensors.source import Deferred, Source
from nestsave.text import listing, plain

_NAME = identify.SAFETENSORS
_METADATA = "__metadata__"
_DTYPES = {
    **{f"{code}{bits}": f"{name}{bits}" for code, name in (("I", "int"), ("U", "uint")) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
}
_CODES = {name: code for code, name in _DTYPES.items()}
_PACKED_BITS = {"F4": 4, "F6_E2M3": 6, "F6_E3M2": 6}


def read(path: str, resources: ExitStack) -> Imported:
    if os.path.isdir(path):
        path = os.path.join(path, identify.only_safetensors_in(Place(path)))
    with open(path, "rb") as file:
        is_index = not identify.is_safetensors(file.read(16))
    return _read_shards(path, resources) if is_index else _read_file(path, resources)


def _read_file(path: str, resources: ExitStack) -> Imported:
    library = need("safetensors", path)
    file = resources.enter_context(io.FileIO(path))
    offset = 8 + int.from_bytes(file.read(8), "little")
    try:
        with library.safe_open(path, "np") as opened:
            metadata = dict(sorted((opened.metadata() or {}).items()))
            slices = {name: opened.get_slice(name) for name in opened.offset_keys()}
            forms = {name: (tensor.get_dtype(), tensor.get_shape()) for name, tensor in slices.items()}
    except library.SafetensorError as error:
        raise _diagnose(file, offset, error) from error
    state, library_name = {}, "torch" if metadata.get("format") == "pt" else "numpy"
    known: dict[tuple[Any, ...], tuple[int, Any]] = {}  # by form: its size, and the first tensor
    # The library has checked that the tensors follow one another without a gap, up to the end of the file.
    for name, (code, shape) in forms.items():
        if (key := (code, *shape)) not in known:
            dtype = dtypes.named(_DTYPES.get(code, ""))
            if dtype is None and code not in _PACKED_BITS:
                raise UnsupportedTypeError(f"{plain(name)} has the element type {plain(code)}; upgrade nestsave")
            nbytes = math.prod(shape) * (_PACKED_BITS[code] if dtype is None else 8 * dtype.itemsize) // 8
            known[key] = nbytes, streams.in_file(file, offset, nbytes, _DTYPES.get(code), shape, code)
        nbytes, tensor = known[key]
        if isinstance(tensor, Deferred):
            tensor = streams.InFile(file, offset, tensor.dtype, tensor.shape)
            tensor.library = library_name
        state[name], offset = tensor, offset + nbytes
    return Imported(in_natural_order(state), metadata, (path,))


def _diagnose(file: io.FileIO, start: int, error: Exception) -> NestsaveError:
    """The library's messages name no tensor."""
    length = os.fstat(file.fileno()).st_size
    if start > length:
        return truncated(length, start)
    with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
        entries = {name: entry for name, entry in json.loads(file.read(start - 8)).items() if name != _METADATA}
        if cut := [plain(name) for name, entry in entries.items() if start + entry["data_offsets"][1] > length]:
            return CorruptFileError(f"the file is truncated, at {length:,} bytes, and lacks {listing(cut)}; {AGAIN}")
        for name, entry in entries.items():
            if entry["dtype"] not in _DTYPES | _PACKED_BITS:
                return UnsupportedTypeError(
                    f"{plain(name)} has the unknown element type {plain(entry['dtype'])}; upgrade safetensors"
                )
    return CorruptFileError(f"this {_NAME} file is damaged ({cause(error)}); {AGAIN}")


def _read_shards(path: str, resources: ExitStack) -> Imported:
    with decoding(f"{_NAME} index"), open(path, "rb") as file:
        index = json.load(file)
        places: dict[str, str] = index["weight_map"]
        require(all(type(shard) is str for shard in places.values()), "a shard's name is not a string")
        metadata = {key: value for key, value in (index.get("metadata") or {}).items() if key != "total_size"}
        if strays := [name for name in places.values() if set(name) & set("/\\:\0") or name in ("", ".", "..")]:
            raise CorruptFileError(f"the shard {plain(strays[0])} is not a plain name in the same folder")
    state: dict[str, Any] = {
        name: damaged(f"it is not in {shard}, as the index says") for name, shard in places.items()
    }
    seen: dict[str, str] = {}
    paths = []
    for shard in dict.fromkeys(places.values()):
        try:
            if not shard.endswith(".safetensors"):
                raise UnsupportedTypeError(f"the shard {plain(shard)} is not a {_NAME} file; convert each shard alone")
            if not os.path.isfile(place := os.path.join(os.path.dirname(path), shard)):
                raise CorruptFileError("the file is missing")
            part = _read_file(place, resources)
        except CorruptFileError as error:
            reason = damaged(f"in its shard {shard}, {str(error).removesuffix(f'; {AGAIN}')}")
            state |= {name: reason for name in places if places[name] == shard}
            continue
        for name, tensor in part.state.items():
            first = seen.setdefault(name, shard)
            state[name] = tensor if first == shard else damaged(f"it is in both {first} and {shard}")
        for key, value in part.metadata.items():
            metadata[key if metadata.get(key, value) == value else f"{shard}:{key}"] = value
        paths.append(place)
    return Imported(in_natural_order(state), metadata, tuple(paths))


def write(export: Export) -> None:
    found = exporting.dotted(export, _NAME, _objection)
    tensors = {name: streams.little_endian(leaf.tensor) for name, leaf in found.items() if leaf.tensor is not None}
    metadata = exporting.metadata(export, _NAME, _as_text)
    if {export.contents.tree.type(leaf.node).kind for leaf in found.values()} == {"torch"}:
        metadata.setdefault("format", "pt")  # transformers looks for it
    total = sum(tensor.nbytes for tensor in tensors.values())
    export.meter.expect(total)
    with ExitStack() as commits:
        # All files are written before any takes its name, and the index takes its name last.
        file = commits.enter_context(export.replacing())
        if not (index := export.place.basename).lower().endswith(SHARD_INDEX):
            _write_file(export, file, tensors, metadata)
            return
        shards, places = _shards(tensors, export.shard_bytes), dict[str, str]()
        for number, shard in enumerate(shards, 1):
            name = f"{index[: -len(SHARD_INDEX)]}-{number:05}-of-{len(shards):05}.safetensors"
            part = commits.enter_context(export.replacing(export.place.parent().join(name)))
            _write_file(export, part, shard, metadata)
            if export.options.durable and export.place.is_local:
                os.fsync(part.fileno())  # a failure must show while the old index is still there
            places |= dict.fromkeys(shard, name)
        files.write(file, 0, json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=2).encode())
        # The format fixes the shards' names. While they are replaced, the old index would name a mix of two versions.
        if len(shards) > 1 and export.place.exists() and export.place.parent().join(name).exists():
            (export.place.resolved() if export.place.is_local else export.place).remove()


def _objection(leaf: Leaf) -> str | None:
    if leaf.tensor is None:
        return leaf.kind
    if leaf.name(".") == _METADATA:
        return "the name is reserved"
    dtype = streams.little_endian(leaf.tensor).dtype
    return None if _code(dtype) else f"a tensor of {dtypes.label(dtype)}"


@functools.lru_cache(maxsize=256)
def _code(dtype: dtypes.DType) -> str | None:
    return _CODES.get(dtypes.label(dtype))


def _as_text(value: Any) -> str | None:
    if isinstance(value, str):
        return str(value) if exporting.is_text(value) else None
    try:
        return json.dumps(value, default=np.generic.item)
    except (TypeError, ValueError, RecursionError):
        return None


def _shards(tensors: dict[str, Source], most: int) -> list[dict[str, Source]]:
    shards: list[dict[str, Source]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > most:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    return shards


def _write_file(export: Export, file: io.FileIO, tensors: dict[str, Source], metadata: dict[str, str]) -> None:
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    placed, end = [], 0
    # The format allows no padding, so only this order aligns every tensor.
    for name, tensor in sorted(tensors.items(), key=lambda entry: -entry[1].dtype.itemsize):
        header[name] = {"dtype": _code(tensor.dtype), "shape": tensor.shape, "data_offsets": [end, end + tensor.nbytes]}
        placed.append((end, tensor))
        end += tensor.nbytes
    text = json.dumps(header, ensure_ascii=False, separators=(",", ":"), check_circular=False).encode()
    text += b" " * (-len(text) % 8)
    files.write(file, 0, len(text).to_bytes(8, "little") + text)
    exporting.write_tensors(export, file, [(8 + len(text) + offset, tensor) for offset, tensor in placed])
