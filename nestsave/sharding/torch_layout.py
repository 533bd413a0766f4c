"""Which boxes of a DTensor this rank has."""

import functools
import itertools
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from nestsave.errors import UnsupportedTypeError
from nestsave.sharding.layouts import Held, Team
from nestsave.tensors import dtypes, regions, torch_adapter
from nestsave.tensors.dtypes import DType, Shape
from nestsave.tensors.regions import Region
from nestsave.tree.optimizers import is_distributed, view_of

is_global = needs_others = is_distributed
_TEAMS: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()  # a mesh keeps its process groups alive


def _local(tensor: Any) -> Any:
    local = tensor._local_tensor
    return (local.wait() if hasattr(local, "wait") else local).detach()  # the result of a collective may be pending


def variant(tensor: Any) -> str:
    torch_adapter.variant(_local(tensor))
    check(tensor)
    grad = "grad" if tensor.requires_grad else ""
    return f"parameter+{grad}".rstrip("+") if isinstance(tensor, torch.nn.Parameter) else grad


def check(tensor: Any) -> None:
    """Refuse a DTensor whose local tensor is not boxes of its values."""
    for placement in tensor.placements:
        if not (placement.is_replicate() or placement.is_shard() or hasattr(placement, "split_factor")):
            raise UnsupportedTypeError(f"it is placed as {placement!r}; redistribute it to Shard or Replicate")
    expected, found = _layout(tensor)[0], tuple(tensor._local_tensor.shape)
    if expected is not None and found != expected and (all(found) or all(expected)):
        raise UnsupportedTypeError(
            f"its placements give this rank {expected} of {tuple(tensor.shape)}, and it holds {found}."
            " For uneven shards, give DTensor.from_local the shape and stride of the whole"
        )


def _layout(tensor: Any) -> tuple[Shape | None, list[tuple[Region, Region]]]:
    """The shape of the local tensor, and each of its boxes: in the whole tensor, and in the local one."""
    mesh = tensor.device_mesh
    if (coordinate := mesh.get_coordinate()) is None:
        return None, []
    cuts = tuple(
        (placement.dim, int(getattr(placement, "split_factor", 1)), count, position)
        for placement, count, position in zip(tensor.placements, mesh.shape, coordinate)
        if not placement.is_replicate()
    )
    return _boxes(tuple(tensor.shape), cuts)


@functools.lru_cache(maxsize=1024)
def _boxes(shape: Shape, cuts: tuple[tuple[int, int, int, int], ...]) -> tuple[Shape, list[tuple[Region, Region]]]:
    """A strided shard, as FSDP makes over tensor parallelism, takes its chunk from each of several larger ones."""
    kept = [[range(length)] for length in shape]
    for axis, factor, count, position in cuts:
        size = sum(map(len, kept[axis]))
        chunks = [_chunk(_chunk(range(size), factor, outer), count, position) for outer in range(factor)]
        pairs = [(chunk, *pair) for chunk in chunks for pair in _placed(kept[axis])]
        runs = (
            run[max(chunk.start - local.start, 0) : max(chunk.stop - local.start, 0)] for chunk, run, local in pairs
        )
        kept[axis] = list(filter(None, runs))
    boxes = [
        (tuple(run for run, _ in box), tuple(at for _, at in box)) for box in itertools.product(*map(_placed, kept))
    ]
    return tuple(sum(map(len, runs)) for runs in kept), boxes


def _chunk(whole: range, count: int, position: int) -> range:
    """As `torch.chunk` cuts, with empty chunks at the end."""
    step = -(-len(whole) // count)
    return whole[position * step : (position + 1) * step]


def _placed(runs: list[range]) -> list[tuple[range, range]]:
    """Each run of an axis, with its place when they are laid end to end."""
    edges = itertools.pairwise(itertools.accumulate(map(len, runs), initial=0))
    return [(run, range(*edge)) for run, edge in zip(runs, edges) if run]


def _views(local: Any, boxes: list[tuple[Region, Region]]) -> list[Any]:
    return [local] if len(boxes) == 1 else [local[regions.slices(place)] for _, place in boxes]


def identity(tensor: Any) -> Hashable:
    return view_of(tensor), tensor.shape, tuple(tensor.placements), tensor.device_mesh


def _team(mesh: Any) -> Team:
    if (team := _TEAMS.get(mesh)) is None:
        team = _TEAMS[mesh] = Team.of(mesh.mesh.flatten().tolist())
    return team


def held(tensor: Any) -> Held:
    local, (_, boxes) = _local(tensor), _layout(tensor)
    whole, *sources = torch_adapter.sources([local, *_views(local, boxes)])
    pieces = [(box, source) for (box, _), source in zip(boxes, sources)]
    return Held(whole.dtype, tuple(tensor.shape), _team(tensor.device_mesh), pieces)


class Spread:
    """A DTensor that is placed like another."""

    def __init__(self, like: Any, dtype: DType) -> None:
        self._like, self._dtype, self._boxes = like, getattr(torch, dtypes.label(dtype)), _layout(like)[1]
        self.boxes = [box for box, _ in self._boxes]

    def open(self, existing: Any) -> list[Any]:
        if existing is None:
            like, mesh = self._like, self._like.device_mesh
            device = mesh.device_type if like.is_meta else like._local_tensor.device
            local = torch.empty_like(_local(like), dtype=self._dtype, device=device)
            existing = type(like).from_local(local, mesh, like.placements, shape=like.shape, stride=like.stride())
        elif not existing.is_inference():
            torch.autograd.graph.increment_version(existing)
        self._tensor = existing
        return _views(_local(existing), self._boxes)

    def close(self) -> Any:
        return self._tensor
