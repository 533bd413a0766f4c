"""A file's twin as the library sees it. This is the tool's only use of the library's private modules."""

from pathlib import Path

import numpy as np

from nestsave import LazyTensor
from nestsave.checkpoint import Checkpoint
from nestsave.tensors import dtypes
from nestsave.tree.nodes import Tree
from tools.vectors import twins
from tools.vectors.twins import Node, Tensor


def _nodes(tree: Tree) -> list[Node]:
    types = (tree.schema[number] for number in tree.types)
    return [Node(t.core, t.kind, t.name, payload, t.fields, t.attributes) for t, payload in zip(types, tree.payloads)]


def twin_and_features(path: Path) -> tuple[bytes, list[str]]:
    with Checkpoint(path) as checkpoint:
        tensors = {}
        for node in checkpoint.tree.tensors:
            lazy = LazyTensor(checkpoint, node)
            data = np.asarray(lazy).view(f"V{lazy.dtype.itemsize}").tobytes() if lazy.nbytes else b""
            tensors[checkpoint.tree.payloads[node]] = Tensor(dtypes.encode(lazy.dtype), lazy.shape, data)
        twin = twins.encode(_nodes(checkpoint.tree), _nodes(checkpoint.metadata_tree), tensors)
        return twin, sorted(checkpoint.reader.index.features())
