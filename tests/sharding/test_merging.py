"""Rank 0's merge of random states, with all ranks in this process."""

import random
import types

import numpy as np
import pytest
from support import assert_same

import nestsave
from nestsave import data_files
from nestsave.checkpoint import ROOT
from nestsave.saving import Contents
from nestsave.sharding import assembly, writing
from nestsave.sharding.layouts import Held, Team
from nestsave.sharding.shares import share_of
from nestsave.sharding.union import Union
from nestsave.store import places
from nestsave.store.writer import Options

SIZE = 4


def save_all(directory, states):
    site = writing.Site(places.of(directory / ROOT), "shard-", Options(durable=False), False)
    exchanges = (types.SimpleNamespace(rank=rank, size=SIZE) for rank in range(SIZE))
    shares = [share_of(state, None, None, exchange) for state, exchange in zip(states, exchanges)]
    merged = assembly.Assembly(Union([share.description(1) for share in shares]), SIZE)
    assigned = (share.assigned(merged.tasks(rank)) for rank, share in enumerate(shares))
    index = merged.index([writing._write_pieces(share, site, None, {}) for share in assigned])
    data_files.write_root(site.root, Contents(merged.tree, shares[0].metadata, []), index, site.options)
    return index


def held(array, team, rank, cuts):
    """The members of a team take turns over `cuts` bands of rows, so with few cuts they hold replicas."""
    rows = len(array) // cuts
    bands = [band for band in range(cuts) if band % len(team) == team.index(rank) % cuts]
    boxes = [(range(band * rows, (band + 1) * rows), range(array.shape[1])) for band in bands]
    return Held(array.dtype, array.shape, Team.of(team), [(box, array[box[0].start : box[0].stop]) for box in boxes])


@pytest.mark.parametrize("seed", range(20))
def test_each_rank_gets_its_own_state_back_and_equal_tensors_are_stored_once(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(assembly, "_LEAST_PART", 64)
    chance, states, expected, nbytes = random.Random(seed), [{} for _ in range(SIZE)], [{} for _ in range(SIZE)], 0
    for number in range(40):
        teams = chance.choice([[[0, 1, 2, 3]], [[0, 1], [2, 3]], [[0, 2], [1, 3]], [[0], [1], [2], [3]]])
        shape, cuts = (8, chance.choice([1, 3] if number else [5000])), chance.choice([1, 2, 4, 8])
        offsets = [chance.choice([0, 0, 0.5]) for _ in teams]
        nbytes += len(set(offsets)) * 8 * shape[0] * shape[1]
        for team, offset in zip(teams, offsets):
            array = np.arange(shape[0] * shape[1], dtype=np.float64).reshape(shape) + number + offset
            for rank in team:
                states[rank][number], expected[rank][number] = held(array, team, rank, cuts), array
    for rank in range(SIZE):
        for state in (states[rank], expected[rank]):
            state |= {"tied": state[3], "same": (1, "a"), "rank": rank * (seed % 2)}
    assert save_all(tmp_path, states).blocks["length"].sum() == nbytes
    nestsave.verify(tmp_path)
    for rank in range(SIZE):
        loaded = nestsave.load(tmp_path, from_rank=rank)
        assert_same(loaded, expected[rank])
        assert loaded["tied"] is loaded[3]
