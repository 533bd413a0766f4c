"""What the ranks of the torch jobs share."""

import datetime
import socket

import torch
from sharding.launching import job
from torch import distributed, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import distribute_tensor

RANK, SIZE, PORT, DIRECTORY = job()


def start():
    """The store lives in rank 0, as it does without torchrun."""
    timeout, listening = datetime.timedelta(seconds=60), None
    if not RANK:
        listening = socket.create_server(("127.0.0.1", PORT)).detach()
    store = distributed.TCPStore("127.0.0.1", PORT, SIZE, not RANK, timeout, master_listen_fd=listening)
    distributed.init_process_group("gloo", store=store, rank=RANK, world_size=SIZE, timeout=timeout)
    return distributed.init_device_mesh("cpu", (SIZE,))


def counting(*shape, dtype=torch.float32):
    return torch.arange(torch.Size(shape).numel()).reshape(shape).to(dtype)


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def training(mesh, seed):
    """Its last bias has fewer rows than there are ranks, and two layers share a weight."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(5, 7), nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 2))
    model[2].weight = model[1].weight
    if mesh is not None:
        fully_shard(model, mesh=mesh)
    return {"model": model, "optimizer": torch.optim.AdamW(model.parameters(), 0.1)}


def step(state):
    state["model"](counting(3, 5) / 10).square().sum().backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()


def assert_trained(state, steps):
    """Every rank sees the same batch, so one process gets the same weights."""
    reference = training(None, seed=0)
    for _ in range(steps):
        step(reference)
    for ours, theirs in zip(state["model"].parameters(), reference["model"].parameters(), strict=True):
        torch.testing.assert_close(ours.full_tensor(), theirs, atol=1e-4, rtol=1e-4)
