"""NumPy's `.npz`: a zip archive of `.npy` members. Nothing is ever pickled or unpickled."""

import functools
import io
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import numpy as np
from numpy.lib import format as npy

from nestsave.formats import exporting, streams
from nestsave.formats.exporting import Leaf
from nestsave.formats.interface import Export, Imported, cause, damaged, decoding, unsupported
from nestsave.store import identify
from nestsave.tensors import dtypes, source
from nestsave.tensors.dtypes import Array
from nestsave.tensors.source import Source

_NAME = identify.NPZ
_HEADERS = {(1, 0): npy.read_array_header_1_0, (2, 0): npy.read_array_header_2_0}


def read(path: str, resources: ExitStack) -> Imported:
    with decoding(_NAME):
        archive = resources.enter_context(zipfile.ZipFile(path))
    state = {}
    for member in archive.infolist():
        name = member.filename.removesuffix(".npy")
        try:
            state[name] = damaged("two members have this name") if name in state else _member(archive, member)
        except Exception as error:
            state[name] = damaged(cause(error))
    return Imported(state)


def _member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> Any:
    if not member.filename.endswith(".npy"):
        return unsupported("this member of the archive is not a .npy array")
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        # For the others, zipfile decodes all that it reads at once, and a kilobyte of bzip2 can hold gigabytes.
        return unsupported("it has a compression that NumPy does not write; save it again with numpy.savez_compressed")
    with archive.open(member) as file:
        if (version := npy.read_magic(file)) not in _HEADERS:
            # Version 3 is for field names outside Latin-1, and NumPy reads its header only along with its data.
            file.seek(0)
            if version == (3, 0):
                return npy.read_array(file, allow_pickle=False)
            return unsupported(f"it has .npy version {version[0]}.{version[1]}; save it again with numpy.savez")
        shape, is_fortran, dtype = _HEADERS[version](file)
        start = file.tell()
    if dtype.hasobject:
        return unsupported("it is a pickled array of objects, and unpickling could run code")
    if dtype.subdtype is not None:
        return damaged(f"its dtype {dtype} has a shape of its own")
    if problem := streams.wrong_shape(dtype, shape, member.file_size - start):
        return problem
    if member.compress_type == zipfile.ZIP_STORED and member.file_size != member.compress_size:
        return damaged("the archive gives it two sizes")

    def stored() -> Iterator[Array]:
        with archive.open(member) as file:
            file.read(start)
            for data in iter(functools.partial(file.read, source.PIECE), b""):
                yield np.frombuffer(data, np.uint8)

    def reordered() -> Iterator[Array]:
        return source.pieces(source.whole(streams.Streamed(dtype, shape[::-1], stored)).T)

    return streams.Streamed(dtype, shape, reordered if is_fortran else stored)


def write(export: Export) -> None:
    tensors = {name: _array(leaf) for name, leaf in exporting.dotted(export, _NAME, _objection).items()}
    exporting.metadata(export, _NAME)
    export.meter.expect(sum(tensor.nbytes for tensor in tensors.values()))
    with (
        export.replacing() as file,
        open(file.fileno(), "wb", closefd=False) as buffered,
        zipfile.ZipFile(buffered, "w") as archive,
    ):
        for name, tensor in tensors.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                member.write(_header(tensor))
                for piece in source.pieces(tensor):
                    member.write(piece.data)
                    export.meter.advance(len(piece))


def _array(leaf: Leaf) -> Source:
    return np.asarray(leaf.value) if leaf.tensor is None else leaf.tensor


def _objection(leaf: Leaf) -> str | None:
    if leaf.tensor is None:
        if not isinstance(leaf.value, bool | int | float | complex | str | bytes | np.generic):
            return leaf.kind
        if isinstance(leaf.value, str | bytes) and np.asarray(leaf.value).item() != leaf.value:
            return f"{leaf.kind} that ends in NUL"
    dtype = dtypes.carried(_array(leaf).dtype)
    if dtype.hasobject:
        return "an int of more than 64 bits"
    if dtype.kind == "V" and dtypes.named(dtypes.label(dtype)) is not None:
        return f"a tensor of {dtypes.label(dtype)}"
    return None if str(dtype).isascii() else "its fields' names are not ASCII"


def _header(tensor: Source) -> bytes:
    out = io.BytesIO()
    facts = {"descr": npy.dtype_to_descr(tensor.dtype), "fortran_order": False, "shape": tensor.shape}
    npy.write_array_header_2_0(out, facts)
    return out.getvalue()
