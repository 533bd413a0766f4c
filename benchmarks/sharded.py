"""Sharded checkpoints against torch.distributed.checkpoint, and their metadata at the scale of a cluster."""

import datetime
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import nestsave
from benchmarks.harness import OURS, Bench, remove, row, set_cache, timed
from nestsave import data_files, saving
from nestsave.checkpoint import ROOT, Checkpoint
from nestsave.packing import pack, unpack
from nestsave.restoring.matching import match
from nestsave.restoring.options import Matching
from nestsave.sharding.assembly import Assembly, receipt
from nestsave.sharding.union import Union
from nestsave.store import header, places
from nestsave.store.arrays import want_region
from nestsave.store.index import BLOCK, DataFile, Index
from nestsave.store.reader import Request
from nestsave.store.writer import Options
from nestsave.tree import tables

PEER, ALONE = "torch.distributed.checkpoint", "nestsave.save of the whole in one process"
TENSORS, ROWS, COLUMNS = 1000, 12, 64  # each rank has this many rows of each simulated tensor


def sharded(bench: Bench) -> None:
    for size in (2, 3):
        command = [sys.executable, "-m", __name__, bench.directory, bench.repeats, size]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}  # the second, as torchrun does
        ranks = [
            subprocess.Popen(
                [*map(str, command), str(rank)], env=environment, stdout=subprocess.DEVNULL if rank else None
            )
            for rank in range(size)
        ]
        try:
            if any(rank.wait(600) for rank in ranks):
                sys.exit("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()


def _rank(bench: Bench, size: int, rank: int) -> None:
    """The job of two saves and loads. The job of three loads what that one saved. Both contenders sync their files."""
    import torch
    from torch import distributed
    from torch.distributed import checkpoint
    from torch.distributed.tensor import Shard, distribute_tensor

    from benchmarks.models import weights

    store, timeout = f"file://{bench.directory}/store-{size}", datetime.timedelta(minutes=5)
    distributed.init_process_group("gloo", init_method=store, rank=rank, world_size=size, timeout=timeout)
    mesh = distributed.init_device_mesh("cpu", (size,))
    state = {
        name: distribute_tensor(each, mesh, [Shard(0)], src_data_rank=None) for name, each in weights("GPT-2").items()
    }
    target = {name: torch.zeros_like(tensor) for name, tensor in state.items()}
    ours, theirs, whole = (bench.directory / name for name in ("ours", "theirs", "whole.nest"))

    def together(prepare: Callable[[], object], action: Callable[[], object]) -> float:
        """Until the last rank is done."""
        if not rank:
            prepare()
        distributed.barrier()
        seconds = torch.tensor(timed(action))
        distributed.all_reduce(seconds, distributed.ReduceOp.MAX)
        return seconds.item()

    def load(path: Path, action: Callable[[], object]) -> float:
        for tensor in target.values():
            tensor.zero_()
        seconds = together(lambda: set_cache(path, warm=True), action)
        assert all(torch.equal(target[name].to_local(), state[name].to_local()) for name in state)
        return seconds

    if size == 2:
        saves = {
            OURS: lambda: together(lambda: remove(ours), lambda: nestsave.save_sharded(ours, state)),
            PEER: lambda: together(lambda: remove(theirs), lambda: checkpoint.save(state, checkpoint_id=theirs)),
            ALONE: lambda: together(lambda: remove(whole), lambda: rank or nestsave.save(whole, weights("GPT-2"))),
        }
        bench.compare("GPT-2, durable sharded save on 2 ranks", saves, 1.5, reference=[ALONE])
    loads = {
        OURS: lambda: load(ours, lambda: nestsave.load_into(ours, target)),
        PEER: lambda: load(theirs, lambda: checkpoint.load(target, checkpoint_id=theirs)),
    }
    bench.compare(f"GPT-2 from 2 ranks, warm load in place on {size}", loads, 1.5)
    distributed.destroy_process_group()


def cluster(bench: Bench) -> None:
    """Rank 0's real merge and root, from made-up messages, and a real plan for a job of three quarters the size."""
    for size in (64, 256, 1024):
        _simulate(bench, size)


def _simulate(bench: Bench, size: int) -> None:
    root, shape, pieces = bench.directory / ROOT, (size * ROWS, COLUMNS), size * TENSORS
    like = {f"layer{number}": np.broadcast_to(np.float32(number), shape) for number in range(TENSORS)}
    contents = saving.collect(like, None, None)
    trees = tables.encode(contents.tree, contents.metadata)

    def description(rank: int) -> list[Any]:
        box = [rank * ROWS, (rank + 1) * ROWS, 0, COLUMNS]
        return [*trees, [["float32", shape, b"all", [box]]], [0] * TENSORS, [b""] * TENSORS]

    # The most that the index can need: a block for each piece, where a real save would pool pieces this small.
    blocks, length = np.zeros(TENSORS, BLOCK), ROWS * COLUMNS * 4
    starts = np.arange(TENSORS) * length
    blocks["file"], blocks["offset"] = 1, header.SIZE + starts
    blocks["stored"] = blocks["padded"] = blocks["length"] = length
    files = [DataFile(f"shard-{rank:032}.nestdata", 2 * TENSORS * length, bytes(16)) for rank in range(size)]
    receipts = [receipt(Index([], starts, starts, blocks, [file])) for file in files]
    messages = [pack(description(rank)) for rank in range(size)]

    def merge() -> None:
        assembly = Assembly(Union(list(map(unpack, messages))), size)
        merged = saving.Contents(assembly.tree, contents.metadata, [])
        data_files.write_root(places.of(root), merged, assembly.index(receipts), Options())

    def plan() -> None:
        box, request = (range(16, 32), range(COLUMNS)), Request()
        with Checkpoint(bench.directory) as checkpoint:
            for fill in match(checkpoint, like, None, None, Matching()).fills:
                want_region(checkpoint.reader, request, int(fill.source), box, np.empty((16, COLUMNS), np.float32))
        assert len(request.parts) == 2 * TENSORS

    merging, planning = timed(merge), bench.medians({OURS: lambda: timed(plan)})[OURS]
    work, nbytes = f"{size:,} ranks of {TENSORS:,} tensors", root.stat().st_size
    row(f"{work}: root file", f"{nbytes / 1e6:.4g} MB", "", f"{nbytes / pieces:.1f} bytes a piece")
    for what, seconds in (("plan one rank's load", planning), ("rank 0 merges and commits", merging)):
        row(f"{work}: {what}", f"{seconds * 1e3:.0f} ms", "", f"{seconds / pieces * 1e6:.2f} µs a piece")


if __name__ == "__main__":
    _rank(Bench(Path(sys.argv[1]), int(sys.argv[2])), *map(int, sys.argv[3:]))
