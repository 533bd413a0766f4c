"""Elixir's `Nx.serialize`: an Erlang term that describes containers, then the tensors' bytes."""

import io
import os
import struct
from contextlib import ExitStack
from typing import Any

from nestsave.errors import UnsupportedTypeError
from nestsave.formats import streams
from nestsave.formats.interface import Imported, decoding, is_unreadable, need, truncated, unsupported
from nestsave.formats.unwinding import Call, each, unwind
from nestsave.packing import require
from nestsave.store import identify
from nestsave.tree import paths
from nestsave.tree.records import record

_PREFIX = struct.Struct(">2sBBQ")
_VERSION = 1
_KINDS = {"f": "float", "bf": "bfloat", "s": "int", "u": "uint", "c": "complex"}
_FLOAT8 = {"f": "float8_e5m2", "f8_e4m3fn": "float8_e4m3fn"}
_CONTAINER = "Elixir.Nx.Container."


def read(path: str, resources: ExitStack) -> Imported:
    erlang, file = need("erlang", path), resources.enter_context(io.FileIO(path))
    with decoding(identify.NX):
        if (prefix := file.read(_PREFIX.size)).startswith(b"nx"):
            _, version, is_big_endian, length = _PREFIX.unpack(prefix)
            if version != _VERSION:
                raise UnsupportedTypeError(
                    f"it has Nx version {version}, and this release reads {_VERSION}; upgrade it"
                )
            if _PREFIX.size + length > (size := os.fstat(file.fileno()).st_size):
                raise truncated(size, _PREFIX.size + length)
            term = erlang.binary_to_term(file.read(length))
        else:  # up to Nx 0.5, the whole file is one term
            _, order, term = erlang.binary_to_term(prefix + file.readall())
            is_big_endian = _text(order.value) == "big"
        decoder = _Decoder(erlang, file, bool(is_big_endian))
        state = unwind(decoder.container(term, ()))
    return Imported(state, {name: found for name, found in decoder.axes.items() if found})


def _text(data: str | bytes) -> str | bytes:
    try:
        return data if isinstance(data, str) else data.decode()
    except UnicodeDecodeError:
        return data


class _Decoder:
    def __init__(self, erlang: Any, file: io.FileIO, is_big_endian: bool) -> None:
        self._erlang, self._file, self._start, self._is_big_endian = erlang, file, file.tell(), is_big_endian
        self.axes: dict[str, dict[str, Any]] = {"axis_names": {}, "vectorized_axes": {}}

    def container(self, term: tuple[Any, ...], path: tuple[Any, ...]) -> Call:
        tag = yield self._plain(term[0])
        if tag in ("t", "tensor"):
            return (yield self._tensor(term, paths.join(path)))
        _, pairs, meta = term
        keys = yield each(self._plain(key) for key, _ in pairs)
        is_positional = tag in (f"{_CONTAINER}Tuple", f"{_CONTAINER}List")
        steps = range(len(keys)) if is_positional else keys
        members = yield each(self.container(value, (*path, step)) for step, (_, value) in zip(steps, pairs))
        if is_positional:
            return tuple(members) if tag.endswith("Tuple") else members
        if tag == f"{_CONTAINER}Map":
            return _mapping(keys, members)
        meta = yield self._plain(meta)
        is_keyword_list = isinstance(meta, list) and all(type(pair) is tuple and len(pair) == 2 for pair in meta)
        for key, value in meta if is_keyword_list else [] if meta == "ok" else [("meta", meta)]:
            keys.append(key)
            members.append(value)
        if not all(type(key) is str for key in keys) or len(set(keys)) < len(keys):
            return _mapping(keys, members)
        return record(tag.removeprefix(_CONTAINER).removeprefix("Elixir."), keys)(*members)

    def _tensor(self, term: tuple[Any, ...], path: str) -> Call:
        shape, (kind, bits), names = yield self._plain(term[1:4])
        dtype = _FLOAT8.get(kind) if bits == 8 and kind in _FLOAT8 else f"{_KINDS.get(kind)}{bits}"
        dtype, original = dtype if bits >= 8 else None, f"{{:{kind}, {bits}}}"
        if any(name is not None for name in names):
            self.axes["axis_names"][path] = names
        if len(term) == 5:
            tensor = streams.in_memory(term[4].value, dtype, shape, original)
        else:
            vectorized, offset, nbytes = yield self._plain(term[4:])
            require(offset >= 0, "a tensor has a negative offset")
            if vectorized:
                self.axes["vectorized_axes"][path] = list(map(list, vectorized))
            tensor = streams.in_file(self._file, self._start + offset, nbytes, dtype, shape, original)
        return streams.Swapped(tensor) if self._is_big_endian and not is_unreadable(tensor) else tensor

    def _plain(self, term: Any) -> Call:
        """Atoms and binaries become strings, and `nil` becomes None."""
        if isinstance(term, self._erlang.OtpErlangAtom):
            return None if _text(term.value) == "nil" else _text(term.value)
        if isinstance(term, self._erlang.OtpErlangBinary):
            return _text(term.value)
        if isinstance(term, bytes):  # Erlang's short form for a list of small integers
            return list(term)
        if isinstance(term, self._erlang.OtpErlangList) and not term.improper:
            term = term.value
        if isinstance(term, list | tuple):
            return type(term)((yield each(map(self._plain, term))))
        if isinstance(term, dict):
            return _mapping((yield each(map(self._plain, term))), (yield each(map(self._plain, term.values()))))
        if term is None:  # the library's spelling of this atom
            return "undefined"
        return term if isinstance(term, int | float) else unsupported(f"it is an {type(term).__name__[3:]}")


def _mapping(keys: list[Any], members: list[Any]) -> Any:
    try:
        found = dict(zip(keys, members))
    except TypeError:
        return unsupported("it is a map whose keys are lists or maps")
    return found if len(found) == len(keys) else unsupported("it has an atom and a string of one spelling as keys")
