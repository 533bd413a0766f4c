"""An open file as its features see it: the two trees, and a reader for the tensors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

from nestsave import jobs
from nestsave.errors import CorruptFileError, about
from nestsave.store import files, places
from nestsave.store.local import Place
from nestsave.store.reader import DamagedBlocksError, Reader, directory_error
from nestsave.text import listing
from nestsave.tree import per_rank, tables
from nestsave.tree.build import build
from nestsave.tree.nodes import Tree
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns, select

ROOT = "root.nest"  # in the directory of a sharded checkpoint
_NAMED_DAMAGE = 100_000


def _reader(place: Place) -> Reader:
    try:
        return Reader(place)
    except (IsADirectoryError, FileNotFoundError, PermissionError) as error:
        # To a store, a directory is a missing file, or a forbidden one for a user who may not list.
        if place.is_local and not isinstance(error, IsADirectoryError):
            raise
        with suppress(FileNotFoundError, type(error)):
            return Reader(place.join(ROOT))
        if isinstance(error, FileNotFoundError) and place.is_directory():
            raise directory_error(place) from None
        raise


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], storage_options: places.StorageOptions = None) -> None:
        path = places.of(path, storage_options)
        self.name = os.fspath(path)
        with about(path):
            self.reader = _reader(path)
            try:
                count = len(self.reader.index.tensor_forms)
                self.tree, self.metadata_tree = tables.decode(self.reader.schema, self.reader.nodes, count)
                self.paths = Paths(self.tree)
                files.allow_open(len(self.reader.index.files))
                if uncovered := self.reader.index.uncovered():
                    raise CorruptFileError(f"the pieces in /index do not cover {self._named(uncovered)[1]}")
            except BaseException:
                self.close()
                raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.reader.close()

    def metadata(self) -> dict[Any, Any]:
        with about(self.name):
            return build(self.metadata_tree, [])

    def choose_rank(self, from_rank: int | None) -> None:
        """Where the ranks saved different values, keep those of `from_rank`, or this rank's in a job of that size."""
        if (rank := per_rank.chosen(self.tree, from_rank, *jobs.current()[:2])) is not None:
            self.tree = per_rank.resolved(self.tree, rank)[0]
            self.paths = Paths(self.tree)

    def part(self, at: Path | None, patterns: Patterns | None) -> Tree:
        """The tree that `at` and `select` ask for."""
        return select(self.tree.subtree(0 if at is None else self.paths.find(at)), patterns)

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Give errors the name of the file, and the paths of damaged tensors."""
        with about(self.name):
            try:
                yield
            except DamagedBlocksError as error:
                raise self._damage(set(error.tensors)) from None

    def _named(self, tensors: set[int]) -> tuple[list[str], str]:
        """The paths of some tensors, and a few of them for a message."""
        nodes = [node for node in self.tree.tensors if self.tree.payloads[node] in tensors]
        names = [self.paths.describe(node, "the root tensor") for node in nodes[:_NAMED_DAMAGE]]
        return names, listing(names, total=len(nodes)) or "data that no path uses"

    def _damage(self, tensors: set[int]) -> CorruptFileError:
        names, where = self._named(tensors)
        error = CorruptFileError(
            f"damaged data (a checksum does not match) in {where}."
            " Copy the file again, or leave the damaged tensors out with select=."
        )
        error.paths = names
        return error
