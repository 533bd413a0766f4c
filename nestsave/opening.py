"""Open a checkpoint of any format as a tree of numbered tensors, none of which has been read yet."""

import os
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager

from nestsave import formats, saving
from nestsave.checkpoint import Checkpoint
from nestsave.describing.summary import Forms
from nestsave.errors import CorruptFileError, UnsupportedTypeError, about
from nestsave.formats import downloads
from nestsave.formats.interface import AGAIN, DAMAGED, UNSUPPORTED, cause
from nestsave.formats.streams import DamagedTensorError
from nestsave.limits import EXPANSION
from nestsave.store import places
from nestsave.store.arrays import stored
from nestsave.store.local import Place
from nestsave.store.plan import numbered_forms
from nestsave.tensors.source import Source
from nestsave.text import listing, plain
from nestsave.tree import reshaping
from nestsave.tree.erase import erase
from nestsave.tree.nodes import REFUSED, Tree
from nestsave.tree.paths import Path, Paths
from nestsave.tree.select import Patterns, select

_EXPLAINED = 5
_ANY_FILE_BYTES = 1 << 30  # the largest tensor that a file of any size may claim
Checksums = dict[tuple[int, int], Hashable]


class Opened(ABC):
    name: str
    format: str
    file_bytes: int
    tree: Tree
    metadata_tree: Tree
    forms: Forms

    @abstractmethod
    def source(self, tensor: int) -> Source: ...

    @abstractmethod
    def explaining(self) -> AbstractContextManager[None]:
        """Give errors the name of the file, and the paths of damaged tensors."""

    def checksums(self, tensors: list[int]) -> list[Checksums]:
        """For runs of each tensor's bytes, by start and stop: keys that are equal only where the bytes are."""
        return [{}] * len(tensors)

    def part(self, nest: bool, at: Path | None, patterns: Patterns | None) -> Tree:
        """What `nest`, `at` and `select` ask for, in that order."""
        with self.explaining():
            tree = reshaping.nested(self.tree) if nest else self.tree
            return select(tree.subtree(0 if at is None else Paths(tree).find(at)), patterns)

    def require_readable(self, tree: Tree) -> None:
        if not (nodes := tree.where(lambda origin: origin in (DAMAGED, UNSUPPORTED))):
            return
        finder, is_damaged = Paths(tree), any(tree.type(node) == DAMAGED for node in nodes)
        reasons: dict[str, list[str]] = {}
        for node in nodes[:1000]:
            reasons.setdefault(plain(str(tree.payloads[node]), None), []).append(finder.describe(node))
        explained = [f"{listing(names, 3)} ({reason})" for reason, names in reasons.items()]
        remedy = f"{AGAIN.capitalize()}, or leave" if is_damaged else "Leave"
        patterns = [f"!{finder.describe(node)}" for node in nodes[:_EXPLAINED]]
        hint = f"select={patterns!r}" if len(nodes) <= _EXPLAINED else "a selection"
        with about(self.name):
            raise (CorruptFileError if is_damaged else UnsupportedTypeError)(
                f"cannot read {listing(explained, _EXPLAINED)}. {remedy} that out with at or {hint}."
            )


class Native(Opened):
    format = formats.NESTSAVE

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.name, self.tree, self.metadata_tree = checkpoint.name, checkpoint.tree, checkpoint.metadata_tree
        self.reader, self._checkpoint = checkpoint.reader, checkpoint
        self.file_bytes = self.reader.header.length + sum(data.length for data in self.reader.index.files)
        self.forms = Forms.of(checkpoint)

    def source(self, tensor: int) -> Source:
        return stored(self.reader, tensor)

    def explaining(self) -> AbstractContextManager[None]:
        return self._checkpoint.explaining()

    def checksums(self, tensors: list[int]) -> list[Checksums]:
        index = self.reader.index
        checksums = index.blocks["checksum"].tolist()
        starts, sizes = index.tensor_starts[tensors], index.run_sizes[tensors]
        blocks = index.block_at(starts)
        is_in_one = (sizes > 0) & (blocks == index.block_at(starts + sizes - 1))
        columns = (column.tolist() for column in (is_in_one, sizes, blocks, starts - index.block_starts[blocks]))
        found: list[Checksums] = []
        for tensor, is_small, size, first, offset in zip(tensors, *columns):
            runs = [(first, offset, offset + size, 0)] if is_small else index.blocks_of(tensor) or ()
            found.append({(at, at + high - low): (checksums[block], low) for block, low, high, at in runs})
        return found


class Foreign(Opened):
    def __init__(self, place: Place, format_name: str, resources: ExitStack) -> None:
        self.name, self.format = place.name, format_name
        with about(place):
            path = downloads.local_path(place, format_name, resources)
            imported = formats.adapter(format_name).read(path, resources)
            self.file_bytes = sum(map(os.path.getsize, imported.files or (path,)))
            tree = _readable(erase(imported.state), max(_ANY_FILE_BYTES, self.file_bytes * EXPANSION))
            contents = saving.gather(tree, saving.erase_metadata(imported.metadata))
        self.tree, self.metadata_tree, self._sources = contents.tree, contents.metadata, contents.sources
        self.forms = Forms(*numbered_forms(self._sources))

    def source(self, tensor: int) -> Source:
        return self._sources[tensor]

    @contextmanager
    def explaining(self) -> Iterator[None]:
        with about(self.name):
            try:
                yield
            except DamagedTensorError as error:
                nodes = (node for node in self.tree.tensors if self._sources[self.tree.payloads[node]] is error.tensor)
                names = list(map(Paths(self.tree).describe, nodes))
                if not names:
                    raise
                damage = CorruptFileError(
                    f"damaged data in {listing(names)} ({error}); {AGAIN}, or leave it out with select."
                )
                damage.paths = names
                raise damage from error.__cause__


def _readable(tree: Tree, most_bytes: int) -> Tree:
    """What cannot be saved is an error only once it is wanted, like what cannot be read."""
    reasons = {node: cause(tree.payloads[node].error) for node in tree.where(REFUSED.__eq__)}
    for node in tree.tensors:
        if getattr(tensor := tree.payloads[node], "nbytes", 0) > most_bytes:
            reasons[node] = f"it claims the shape {tuple(tensor.shape)}, and the file holds almost none of it"
    types, payloads = tree.types.copy(), tree.payloads.copy()
    for node, reason in reasons.items():
        types[node], payloads[node] = len(tree.schema), reason
    return Tree([*tree.schema, UNSUPPORTED], types, payloads)


@contextmanager
def opened(path: str | os.PathLike[str]) -> Iterator[Opened]:
    place = places.of(path)
    with ExitStack() as resources:
        # Trying our own format first saves it some requests to a store.
        found: Opened | None = None
        try:
            found = Native(resources.enter_context(Checkpoint(place)))
        except (CorruptFileError, IsADirectoryError):
            if (format_name := formats.of_source(place)) == formats.NESTSAVE:
                raise
        yield found or Foreign(place, format_name, resources)
