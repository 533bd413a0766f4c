"""The targets for our own tables. An input is one byte that picks a valid file, then a table to put into it."""

import dataclasses
import itertools
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from xxhash import xxh3_128_digest

import nestsave
from nestsave.browsing import LazyTensor, Subtree
from nestsave.packing import pack, unpack
from nestsave.store import header
from tools.fuzz import states
from tools.fuzz.target import Target, command, refusable

_BROWSED = 12  # entries of a file


def _table(file: bytes, name: str) -> bytes:
    table = header.decode(file[:1024], len(file)).tables[header.TABLES.index(name)]
    return file[table.offset : table.offset + table.length]


def _with_table(file: bytes, name: str, data: bytes) -> bytes:
    """This function, the one above and `_in_pieces` are all that the fuzzer knows of the layout."""
    old = header.decode(file[:1024], len(file))
    tables = list(old.tables)
    tables[header.TABLES.index(name)] = header.Table(len(file), len(data), xxh3_128_digest(data))
    new = dataclasses.replace(old, length=len(file) + len(data), tables=tuple(tables))
    return new.encode() + file[header.SIZE :] + data


def _in_pieces(path: Path) -> Any:
    """Only a job of several ranks writes pieces, so make the first tensor of a file the whole of the others."""
    nestsave.save(path, [np.empty(0, "i1"), *(np.ones((rows, 2), "f4") for rows in (3, 3, 2, 2))], durable=False)
    index = unpack(_table(path.read_bytes(), "index"))
    index["forms"][0] = ["float32", [5, 4]]
    index.update(features=["pieces"], pieces=[[0, [2, 2]]])
    path.write_bytes(_with_table(path.read_bytes(), "index", pack(index)))
    return nestsave.load(path)


class Table(Target):
    def __init__(self, folder: Path, name: str) -> None:
        super().__init__(folder)
        self._name, self._bases = name, list[tuple[Path, Any]]()
        for number, (state, options) in enumerate(states.tensors() + states.trees() * (name != "index")):
            nestsave.save(path := folder / f"{number}.nest", state, durable=False, **options)
            self._bases.append((path, state))
        self._bases.append((path := folder / "pieces.nest", _in_pieces(path)))
        names = itertools.count()
        # A kept corpus names the data file, so it must be the same in each run.
        with mock.patch("os.urandom", lambda length: next(names).to_bytes(length)):
            nestsave.save_sharded(folder, state := {"w": np.ones((4, 3)), "n": 1}, durable=False)
        self._bases.append((folder / "root.nest", state))

    def seeds(self) -> list[bytes]:
        return [bytes([at]) + _table(path.read_bytes(), self._name) for at, (path, _) in enumerate(self._bases)]

    def decode(self, data: bytes) -> Any:
        return {data[:1]: unpack(data[1:])}

    def encode(self, value: Any) -> bytes:
        ((base, table),) = value.items()
        return base + pack(table)

    def run(self, data: bytes) -> bool:
        (base, state), path = self._bases[sum(data[:1]) % len(self._bases)], self.folder / "input.nest"
        path.write_bytes(_with_table(base.read_bytes(), self._name, data[1:]))
        try:
            file = nestsave.open(path)
        except nestsave.NestsaveError:
            return False
        with file:
            _browse(file)
        for read in (
            lambda: nestsave.verify(path, threads=1),
            lambda: str(nestsave.compare(path, state)),
            lambda: nestsave.load(path, like=state, missing="keep", unexpected="ignore", cast=True, threads=1),
            lambda: nestsave.load(path, select="**/w", mmap=True, verify=False, to="numpy", threads=1),
            lambda: command("inspect", path),
            lambda: command("inspect", path, "--json", "--stats"),
            lambda: command("diff", base, path),
            lambda: nestsave.convert(path, self.folder / "copy.nest", nest=True, durable=False, threads=1),
            lambda: nestsave.convert(path, self.folder / "copy.npz", durable=False, threads=1),
        ):
            with refusable():
                read()
        with refusable():
            nestsave.save(self.folder / "copy.nest", nestsave.load(path, threads=1), durable=False, threads=1)
            return True
        return False


def _browse(file: Any) -> None:
    for look in (file.paths, file.__repr__, lambda: file.metadata):
        with refusable():
            look()
    found = [file]
    for entry in itertools.islice(found, _BROWSED):
        with refusable():
            if isinstance(entry, Subtree):
                found += entry.values()
            elif isinstance(entry, LazyTensor):
                entry[...]
                with suppress(IndexError):
                    entry[..., ::-2]
                    entry[-1]
