"""Browse a file without loading it."""

import html
import itertools
import math
import operator
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any, Self

import numpy as np

from nestsave.checkpoint import Checkpoint
from nestsave.describing.outline import Line, Outline
from nestsave.describing.summary import Forms, Summary
from nestsave.destinations import fetch
from nestsave.progress import Meter
from nestsave.store.arrays import read_region
from nestsave.store.places import StorageOptions
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.regions import Region
from nestsave.text import plain, size
from nestsave.tree.build import build
from nestsave.tree.nodes import LEAVES, SEQUENCE, TENSOR
from nestsave.tree.paths import Path

_REPR_LINES = 40


class LazyTensor:
    """A tensor in an open file. Indexing it reads and verifies only the blocks that hold the result."""

    def __init__(self, checkpoint: Checkpoint, node: int) -> None:
        self._checkpoint, self._node = checkpoint, node
        self._tensor = checkpoint.tree.payloads[node]
        self._form = checkpoint.reader.index.form(self._tensor)
        self.shape = self._form.shape

    @property
    def dtype(self) -> DType:
        return dtypes.real(self._form.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self._form.nbytes

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor with no axes has no length")
        return self.shape[0]

    def __getitem__(self, key: Any) -> Any:
        try:
            region, finish = _basic_index(key if isinstance(key, tuple) else (key,), self.shape)
        except IndexError as error:
            raise IndexError(f"{self._checkpoint.name}: {self._path()}: {error}") from None
        with self._checkpoint.explaining():
            result = read_region(self._checkpoint.reader, self._tensor, region)[finish]
        return result if not isinstance(result, np.ndarray) or result.flags.c_contiguous else result.copy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("reading a lazy tensor always makes a copy")
        return np.asarray(self[...], dtype)

    def _path(self) -> str:
        return self._checkpoint.paths.describe(self._node)

    def __repr__(self) -> str:
        return (
            f"<lazy tensor {self._path()}: {plain(dtypes.label(self._form.dtype))} {self.shape}, {size(self.nbytes)}>"
        )


def _basic_index(key: tuple[Any, ...], shape: Shape) -> tuple[Region, tuple[Any, ...]]:
    """The region to read, and the index that then drops, adds and reverses its axes."""
    used = sum(part is not None and part is not Ellipsis for part in key)
    if used > len(shape):
        raise IndexError(f"{used} indices are too many for the shape {shape}")
    if sum(part is Ellipsis for part in key) > 1:
        raise IndexError("an index can have only one ellipsis")
    region: list[range] = []
    finish: list[Any] = []
    for part in key:
        if part is Ellipsis:
            region += map(range, shape[len(region) : len(region) + len(shape) - used])
        elif isinstance(part, slice):
            taken = range(shape[len(region)])[part]
            region.append(taken if taken.step > 0 else taken[::-1])
            part = slice(None, None, 1 if taken.step > 0 else -1)
        elif part is not None:
            if isinstance(part, bool) or not hasattr(part, "__index__") or np.ndim(part):
                raise IndexError("only integers, slices, ... and None index a lazy tensor; np.asarray reads all of it")
            axis, position = len(region), operator.index(part)
            if not -shape[axis] <= position < shape[axis]:
                raise IndexError(f"index {position} is out of bounds for axis {axis} of the shape {shape}")
            region.append(range(position % shape[axis], position % shape[axis] + 1))
            part = 0
        finish.append(part)
    return (*region, *map(range, shape[len(region) :])), tuple(finish)


class Subtree:
    """A container in an open file. Like a dict, it iterates over its keys; for a list, those are its positions."""

    def __init__(self, checkpoint: Checkpoint, node: int) -> None:
        self._checkpoint, self._node = checkpoint, node

    def __getitem__(self, path: Path | int) -> Any:
        """A lazy tensor, a value, or another subtree."""
        checkpoint = self._checkpoint
        if (
            type(path) is int
            and path < 0
            and checkpoint.tree.type(checkpoint.tree.content(self._node)).core == SEQUENCE
        ):
            path += len(self)
        with checkpoint.explaining():
            return self._entry(checkpoint.paths.find(path, self._node))

    def _entry(self, node: int) -> Any:
        checkpoint, content = self._checkpoint, self._checkpoint.tree.content(node)
        origin = checkpoint.tree.type(content)
        if origin.core not in LEAVES:
            return Subtree(checkpoint, node)
        if origin.core == TENSOR and origin.kind != libraries.PYTHON:
            return LazyTensor(checkpoint, content)
        tree = checkpoint.tree.subtree(node)
        return build(tree, fetch(checkpoint, tree, to="numpy", meter=Meter()))

    def __contains__(self, path: Path | int) -> bool:
        with self._checkpoint.explaining():
            return self._checkpoint.paths.has(path, self._node)

    @cached_property
    def _entries(self) -> list[tuple[Any, int]]:
        with self._checkpoint.explaining():
            return self._checkpoint.paths.entries(self._node, details=False)

    def keys(self) -> list[Any]:
        return [step for step, _ in self._entries]

    def values(self) -> list[Any]:
        with self._checkpoint.explaining():
            return [self._entry(node) for _, node in self._entries]

    def items(self) -> list[tuple[Any, Any]]:
        return list(zip(self.keys(), self.values()))

    def __iter__(self) -> Iterator[Any]:
        return iter(self.keys())

    def __len__(self) -> int:
        return len(self._entries)

    def paths(self) -> list[Path]:
        """The paths of the tensors, in tree order. A path is a tuple only where its string would lead elsewhere."""
        checkpoint, tree = self._checkpoint, self._checkpoint.tree
        nodes = (node for node in tree.among(tree.tensors, self._node) if tree.type(node).kind != libraries.PYTHON)
        with checkpoint.explaining():
            return [checkpoint.paths.public(node, self._node) for node in nodes]

    def _lines(self) -> tuple[str, list[Line], bool]:
        checkpoint = self._checkpoint
        with checkpoint.explaining():
            summary = Summary(checkpoint.paths, Forms.of(checkpoint), self._node)
            lines = list(itertools.islice(Outline(summary).lines(budget=_REPR_LINES), _REPR_LINES + 1))
        where = f" at {checkpoint.paths.describe(self._node)}" if self._node else ""
        title = f"{plain(checkpoint.name)}{where}: {summary.totals().brief()}"
        return title, lines[:_REPR_LINES], len(lines) > _REPR_LINES

    def __repr__(self) -> str:
        title, lines, cut = self._lines()
        return "\n".join([f"<{title}>", *(f"{line.guide}{line.name}  {line.detail}" for line in lines), *["…"] * cut])

    def _repr_html_(self) -> str:
        title, lines, cut = self._lines()
        cells = [(line.guide + line.name, line.detail, size(line.nbytes) if line.nbytes else "") for line in lines]
        style = "text-align:left;white-space:pre;font-family:monospace;padding:0 1em 0 0"
        rows = ("".join(f'<td style="{style}">{html.escape(cell)}</td>' for cell in row) for row in cells)
        body = "".join(f"<tr>{row}</tr>" for row in (*rows, *["<td>…</td>"] * cut))
        return f'<div class="tex2jax_ignore mathjax_ignore"><b>{html.escape(title)}</b><table>{body}</table></div>'


class File(Subtree):
    """An open file. Threads may share it.

    It shows one version of the file, whatever is saved to its path later. At a URL, reading a replaced one raises.
    """

    @cached_property
    def metadata(self) -> dict[Any, Any]:
        return self._checkpoint.metadata()

    def close(self) -> None:
        self._checkpoint.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def open(path: str | os.PathLike[str], *, storage_options: StorageOptions = None) -> File:
    """Open a file to browse. Only its tables are read until a tensor is indexed."""
    return File(Checkpoint(path, storage_options), 0)
