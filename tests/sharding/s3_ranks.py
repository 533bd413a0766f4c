"""Checks for each of two torch ranks that share only a bucket of the tests' own server."""

import json
import os
import sys

import torch
from sharding.launching import run_checks
from sharding.torch_job import RANK, counting, spread, start
from torch.distributed.tensor import Shard

import nestsave

LINE = start()
URL, GIVEN = sys.argv[5], json.loads(sys.argv[6])


def check_a_bucket_holds_a_checkpoint_and_a_history():
    history = nestsave.History(f"{URL}/run", keep_last=1, **GIVEN)
    for step in range(2):
        state = {"w": spread(counting(5, 4) + step, LINE, Shard(0)), "rank": RANK}
        nestsave.save_sharded(f"{URL}/checkpoint", state, **GIVEN)
        history.save_async(step, state).result()
        assert history.steps() == [step]
        like = {"w": spread(torch.zeros(5, 4), LINE, Shard(1)), "rank": -1}
        for loaded in (nestsave.load(f"{URL}/checkpoint", like=like, **GIVEN), history.load(like=like)):
            assert torch.equal(loaded["w"].full_tensor(), counting(5, 4) + step) and loaded["rank"] == RANK


run_checks(globals())
os._exit(0)
