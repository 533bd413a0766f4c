"""An open file as its features see it: the two trees, and a reader for the tensors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from nestsave.errors import CorruptFileError, about
from nestsave.store import places
from nestsave.store.reader import DamagedBlocksError, Reader
from nestsave.text import listing
from nestsave.tree import tables
from nestsave.tree.build import build
from nestsave.tree.nodes import Tree
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns, select

_NAMED_DAMAGE = 100_000


class Checkpoint:
    def __init__(self, path: str | os.PathLike[str], storage_options: places.StorageOptions = None) -> None:
        path = places.of(path, storage_options)
        self.name = os.fspath(path)
        with about(path):
            self.reader = Reader(path)
            try:
                count = len(self.reader.index.tensor_forms)
                self.tree, self.metadata_tree = tables.decode(self.reader.schema, self.reader.nodes, count)
            except BaseException:
                self.close()
                raise
        self.paths = Paths(self.tree)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.reader.close()

    def metadata(self) -> dict[Any, Any]:
        with about(self.name):
            return build(self.metadata_tree, [])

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

    def _damage(self, tensors: set[int]) -> CorruptFileError:
        nodes = [node for node in self.tree.tensors if self.tree.payloads[node] in tensors]
        names = [self.paths.describe(node, "the root tensor") for node in nodes[:_NAMED_DAMAGE]]
        error = CorruptFileError(
            f"damaged data (a checksum does not match) in {listing(names, total=len(nodes)) or 'an unused block'}."
            " Copy the file again, or leave the damaged tensors out with select=."
        )
        error.paths = names
        return error
