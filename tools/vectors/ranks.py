"""A sharded save by two real processes."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch import distributed
from torch.distributed.tensor import Replicate, Shard, distribute_tensor

import nestsave

_SIZE = 2


def sharded(path: Path) -> None:
    with tempfile.TemporaryDirectory() as meeting:
        command = [sys.executable, "-m", __name__, str(path.parent), f"{meeting}/store"]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
        ranks = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(_SIZE)]
        try:
            if any(rank.wait(120) for rank in ranks):
                raise SystemExit("a rank failed")
        finally:
            for rank in ranks:
                rank.kill()


def _save(directory: str, store: str, rank: int) -> None:
    distributed.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=_SIZE)
    mesh, whole = distributed.init_device_mesh("cpu", (_SIZE,)), torch.arange(15.0).reshape(5, 3)
    placements = {"rows": Shard(0), "columns": Shard(1), "replicated": Replicate()}
    state = {name: distribute_tensor(whole + len(name), mesh, [placement]) for name, placement in placements.items()}
    own = {"step": 7, "position": 100 * rank} | ({"last": True} if rank else {})
    nestsave.save_sharded(directory, state | own)
    distributed.destroy_process_group()


if __name__ == "__main__":
    _save(sys.argv[1], sys.argv[2], int(sys.argv[3]))
