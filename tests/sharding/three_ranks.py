"""Checks for each of three torch ranks, on what four torch ranks and two JAX processes saved."""

import os
import signal
import sys
from unittest import mock

import pytest
import torch
from sharding.launching import bytes_read, run_checks
from sharding.torch_job import DIRECTORY, RANK, assert_trained, counting, spread, start, step, training
from torch import distributed
from torch.distributed.tensor import Shard

import nestsave
from nestsave import data_files

LINE = start()


def check_fsdp_resumes_at_another_size():
    nestsave.load_into(DIRECTORY / "fsdp", state := training(LINE, seed=1))
    step(state)
    assert_trained(state, 2)
    nestsave.History(DIRECTORY / "run").load_into(state)
    assert_trained(state, 3)


def check_a_rank_reads_little_more_than_its_share():
    like = spread(torch.empty(600, 500, device="meta"), LINE, Shard(0))
    made, count = bytes_read(lambda bar: nestsave.load(DIRECTORY / "tensors", at="rows", like=like, progress=bar))
    assert torch.equal(made.to_local(), counting(600, 500).chunk(3)[RANK]) and count <= 200 * 500 * 4 + 2 * 20_000


def check_what_jax_saved_loads():
    target = spread(torch.zeros(8, 6), LINE, Shard(1))
    nestsave.load_into(DIRECTORY / "jax", target, at="grid")
    assert torch.equal(target.full_tensor(), counting(8, 6))


def check_values_of_each_rank_need_a_choice():
    with pytest.raises(nestsave.MismatchError, match=r"position +file has a value for each of 4 ranks"):
        nestsave.load_into(DIRECTORY / "own", {"position": 0}, at="data", select="position")
    nestsave.load_into(DIRECTORY / "own", target := {"position": 0}, at="data", select="position", from_rank=RANK)
    assert target == {"position": 100 * RANK}


def check_a_killed_rank_leaves_the_old_checkpoint():
    victim, directory = int(sys.argv[5]), DIRECTORY / f"killed{sys.argv[5]}"
    nestsave.save_sharded(directory, spread(counting(9), LINE, Shard(0)))
    distributed.barrier()
    distributed.distributed_c10d._set_pg_timeout(distributed.distributed_c10d.timedelta(seconds=2))

    def die(*_):
        os.kill(os.getpid(), signal.SIGKILL)

    # Rank 0 dies when every data file is there, and another rank in the middle of its own.
    with (
        mock.patch.object(data_files, "write_root", die),
        pytest.raises(nestsave.NestsaveError, match=r"silent for 2 s|cannot be reached"),
    ):
        nestsave.save_sharded(directory, spread(-counting(9), LINE, Shard(0)), progress=RANK == victim > 0 and die)
    assert torch.equal(nestsave.load(directory), counting(9))


run_checks(globals())
os._exit(0)
