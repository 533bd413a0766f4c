"""Tell what a file is from its first bytes."""

import os
import re
import shlex

from nestsave.errors import NestsaveError
from nestsave.store.local import Place
from nestsave.text import listing, plain

HDF5 = b"\x89HDF\r\n\x1a\n"
SNIFFED_BYTES = 1024

SAFETENSORS, PYTORCH, NPZ, PLAIN_HDF5, FLAX = "safetensors", "PyTorch", "NumPy .npz", "HDF5", "Flax msgpack"
JLD2, BURN_MPK, BURN_BPK, NX = "JLD2", "Burn .mpk", "Burn .bpk", "Nx"
_SIGNATURES = {
    JLD2: rb"HDF5-based Julia Data Format",
    PLAIN_HDF5: re.escape(HDF5),
    BURN_BPK: rb"NRUB",
    BURN_MPK: rb"[\x82\x83]\xa8metadata[\x82-\x8f]\xa5float",
    NX: rb"nx[\x01-\x08][\x00\x01]\x00|\x83h\x03a\x01",
    NPZ: rb"PK\x05\x06",
    PYTORCH: rb"\x80[\x02-\x05](\x95.{8})?\x8a\x0al\xfc\x9c",
    SAFETENSORS: rb'\s*\{\s*"(weight_map|metadata"\s*:\s*\{[^{}]*\}\s*,\s*"weight_map)"',  # the index of some shards
    FLAX: rb"([\x81-\x8f]|\xde..|\xdf\x00...)[\xa0-\xbf\xd9]|(\xc7.|\xc8..|\xc9....|\xd8)\x01\x93",
    "NumPy .npy": rb"\x93NUMPY",
    "GGUF": rb"GGUF",
    "pickle": rb"\x80[\x02-\x05]",
}
_OWN_LIBRARY = "read it with its own library, then nestsave.save it"
_UNCONVERTIBLE = {
    "NumPy .npy": "numpy.load it, then nestsave.save it",
    "GGUF": _OWN_LIBRARY,
    "pickle": f"loading it could run code, so only if you trust it, {_OWN_LIBRARY}",
    "zip": "unpack it, and convert the checkpoint inside (for .keras, that is model.weights.h5)",
}


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and head[4:8] == bytes(4)


def foreign_format(head: bytes) -> str | None:
    """The name of the checkpoint format that starts like this."""
    if head.startswith(b"PK\x03\x04"):
        first_name = head[30 : 30 + int.from_bytes(head[26:28], "little")]
        is_torch = re.search(rb"/(data\.pkl|data/[^/]+|byteorder|\.format_version)$", first_name)
        return NPZ if first_name.endswith(b".npy") else PYTORCH if is_torch else "zip"
    if is_safetensors(head):
        return SAFETENSORS
    return next((name for name, pattern in _SIGNATURES.items() if re.match(pattern, head, re.DOTALL)), None)


def safetensors_in(directory: Place) -> list[str]:
    """The checkpoints in a Hugging Face folder: its indexes of shards, or else its single files."""
    names = sorted(directory.names())
    indexes = [name for name in names if re.search(r"\.safetensors\.index(\.\w+)?\.json$", name)]
    return indexes or [name for name in names if name.endswith(".safetensors")]


def only_safetensors_in(directory: Place) -> str:
    if len(found := safetensors_in(directory)) > 1:
        raise NestsaveError(f"this folder holds several checkpoints; name one of {plain(listing(found), None)}")
    return found[0]


def convert_command(path: str) -> str:
    stem = path.rstrip("/") if os.path.isdir(path) else os.path.splitext(path)[0]
    destination = f"{stem}.converted.nest" if path == f"{stem}.nest" else f"{stem}.nest"
    return plain(shlex.join(["nestsave", "convert", path, destination]), None)


def explain(head: bytes, path: str = "FILE") -> str:
    """What a file without our magic number is, and what to do about it."""
    if not head:
        return "the file is empty (0 bytes); the copy or download that made it did not finish"
    if head.startswith(b"version https://git-lfs"):
        return "this is a Git LFS pointer, not the checkpoint; run `git lfs pull`"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml", b"<head")):
        return "this is an HTML or XML page, probably an error from a download; check the address and fetch it again"
    if name := foreign_format(head):
        remedy = _UNCONVERTIBLE.get(name) or f"run `{convert_command(path)}`"
        return f"this is {'an' if name in (PLAIN_HDF5, NX) else 'a'} {name} file, not a nestsave file; {remedy}"
    if head.startswith(b"\x1f\x8b"):
        return "this is a gzip archive; unpack it first"
    if head[512:520] == HDF5:
        return "the header is damaged, or this is an HDF5 file that nestsave did not write"
    return f"not a nestsave file, nor in a format that convert reads: it starts with {head[:8]!r}"
