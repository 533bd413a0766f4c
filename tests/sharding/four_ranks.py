"""Checks for each of four torch ranks. They leave checkpoints for the other jobs."""

import errno
import os
import random
import threading
from unittest import mock

import numpy as np
import pytest
import torch
from sharding.launching import bytes_read, run_checks
from sharding.torch_job import DIRECTORY, RANK, SIZE, assert_trained, counting, spread, start, step, training
from torch import distributed, nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.placement_types import _StridedShard

import nestsave
from nestsave import data_files

LINE = start()
SQUARE = distributed.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
LAYOUTS = [
    (LINE, Shard(0)),
    (LINE, Shard(1)),
    (LINE, Replicate()),
    (SQUARE, Shard(1), Shard(0)),
    (SQUARE, Shard(0), Shard(0)),
    (SQUARE, Replicate(), Shard(1)),
    (SQUARE, _StridedShard(0, split_factor=2), Shard(0)),
    (SQUARE, _StridedShard(1, split_factor=2), Replicate()),
    (SQUARE["tensor"], Shard(0)),
    (distributed.DeviceMesh("cpu", [1, 3]), Shard(1)),
]


def shards(directory):
    return sorted(directory.glob("*.nestdata"))


def check_every_layout_loads_into_every_other():
    for shape, compression in (((9, 7), None), ((1, 3, 2), None), ((0, 3), None), ((67, 45), "zstd")):
        whole = counting(*shape)
        state = [spread(whole, *layout) for layout in LAYOUTS]
        nestsave.save_sharded(DIRECTORY / "layouts", state, chunk_bytes=1000, compression=compression, durable=False)
        assert all(torch.equal(tensor, whole) for tensor in nestsave.load(DIRECTORY / "layouts"))
        for expected in state:
            target = [torch.zeros_like(expected) for _ in state]
            made = nestsave.load(DIRECTORY / "layouts", like=target)
            cast = nestsave.load(DIRECTORY / "layouts", like=[tensor.half() for tensor in target], cast=True)
            nestsave.load_into(DIRECTORY / "layouts", target)
            for tensor in (*made, *target, *cast):
                assert (tensor.placements, tensor.shape) == (expected.placements, expected.shape)
                assert torch.equal(tensor.to_local(), expected.to_local().to(tensor.dtype))


def check_tensors_for_the_other_jobs():
    state = {
        "rows": spread(counting(600, 500), LINE, Shard(0)),
        "columns": spread(counting(12, 10, dtype=torch.bfloat16), LINE, Shard(1)),
        "grid": nn.Parameter(spread(counting(12, 10), SQUARE, Shard(0), Shard(1))),
        "scalar": spread(torch.tensor(2.5), LINE, Replicate()),
        "plain": counting(6),
        "step": 7,
    }
    nestsave.save_sharded(DIRECTORY / "tensors", state, chunk_bytes=20_000, metadata={"from": RANK})
    assert len(shards(DIRECTORY / "tensors")) == SIZE


def check_a_rank_reads_only_its_own_blocks():
    for dtype in (torch.float32, torch.bfloat16):
        like = spread(torch.zeros(600, 500, dtype=dtype), LINE, Shard(0))
        _, count = bytes_read(
            lambda bar, like=like: nestsave.load_into(DIRECTORY / "tensors", like, at="rows", cast=True, progress=bar)
        )
        assert count == 150 * 500 * 4 * (1 if dtype == torch.float32 else 2)  # a narrowing cast is checked first


def check_fsdp_resumes():
    step(state := training(LINE, seed=0))
    nestsave.save_sharded(DIRECTORY / "fsdp", state)
    for mesh in (LINE, SQUARE):
        nestsave.load_into(DIRECTORY / "fsdp", resumed := training(mesh, seed=1))
        step(resumed)
        assert_trained(resumed, 2)


def check_replicas_are_written_once_and_evenly():
    many = [counting(100_000) + number for number in range(8)]
    for state in (many, [spread(each, LINE, Replicate()) for each in many], [counting(4099, 1025)]):
        nestsave.save_sharded(DIRECTORY / "replicas", state, durable=False)
        sizes = [path.stat().st_size for path in shards(DIRECTORY / "replicas")]
        assert len(sizes) == SIZE and max(sizes) < 1.05 * sum(each.numel() * 4 for each in state) / SIZE
        assert torch.equal(nestsave.load(DIRECTORY / "replicas")[0].reshape(-1), counting(state[0].numel()))


def own_state():
    return {
        "same": counting(4),
        "rng": torch.Generator().manual_seed(RANK).get_state(),
        "generator": np.random.default_rng(RANK),
        "python": random.Random(RANK).getstate(),
        "data": {"epoch": 3, "position": 100 * RANK, "queue": [RANK] * RANK},
        "zero": -0.0 if RANK else 0.0,
        "nan": float("nan"),
        "sparse": (counting(5) <= RANK).float().to_sparse(),
    } | ({"some": RANK} if RANK % 2 else {})


def check_each_rank_gets_its_own_values_back():
    nestsave.save_sharded(DIRECTORY / "own", state := own_state())
    loaded = nestsave.load(DIRECTORY / "own")
    assert (loaded["data"], loaded["python"], loaded["some"]) == (state["data"], state["python"], state.get("some"))
    assert torch.equal(loaded["sparse"].to_dense(), state["sparse"].to_dense())
    target = {"rng": torch.zeros_like(state["rng"]), "generator": np.random.default_rng(99)}
    nestsave.load_into(DIRECTORY / "own", target, unexpected="ignore")
    assert torch.equal(target["rng"], state["rng"]) and target["generator"].random() == state["generator"].random()
    assert nestsave.load(DIRECTORY / "own", at="data/position", from_rank=2) == 200


def check_pipeline_stages_make_one_tree():
    def stage(seed):
        torch.manual_seed(seed)
        layer = nn.Linear(3, 4 + RANK // 2)
        torch.distributed.fsdp.fully_shard(layer, mesh=SQUARE["tensor"])
        model = nn.ModuleDict({f"layer{RANK // 2}": layer})
        return {"model": model, "optimizer": torch.optim.AdamW(model.parameters())}, layer

    state, layer = stage(RANK // 2)
    layer(counting(2, 3)).sum().backward()
    state["optimizer"].step()
    nestsave.save_sharded(DIRECTORY / "stages", state)
    assert list(nestsave.load(DIRECTORY / "stages", at="model")) == [
        f"layer{number}.{name}" for number in (0, 1) for name in ("weight", "bias")
    ]
    target, restored = stage(9)
    report = nestsave.load_into(DIRECTORY / "stages", target, unexpected="ignore")
    assert len(report.unexpected) == 2 and torch.equal(restored.weight.to_local(), layer.weight.to_local())
    moments = (each["optimizer"].state_dict()["state"][0]["exp_avg"].to_local() for each in (state, target))
    assert torch.equal(*moments)


def check_different_meshes_with_different_values_lose_nothing():
    nestsave.save_sharded(DIRECTORY / "teams", spread(counting(4) + RANK // 2, SQUARE["tensor"], Shard(0)))
    assert [nestsave.load(DIRECTORY / "teams", from_rank=rank)[0].item() for rank in range(SIZE)] == [0, 0, 1, 1]


def refused(error, match, state, **options):
    """The save raises on this rank, and the checkpoint before it is all that remains."""
    directory = DIRECTORY / "kept"
    nestsave.save_sharded(directory, {"w": spread(counting(8), LINE, Shard(0))}, durable=False)
    before = sorted(os.listdir(directory))
    distributed.barrier()
    with pytest.raises(error, match=match):
        nestsave.save_sharded(directory, state, **options)
    distributed.barrier()
    assert sorted(os.listdir(directory)) == before and torch.equal(nestsave.load(directory)["w"], counting(8))
    distributed.barrier()


def check_disagreements_are_named():
    shapes = r"disagree on a/w: rank 0 has float32 \(3,\), and rank 2 has float32 \(4,\)"
    refused(nestsave.MismatchError, shapes, {"a": {"w": torch.zeros(3 + (RANK == 2))}})
    tensor = spread(counting(8, dtype=torch.int8 if RANK == 3 else torch.uint8), LINE, Shard(0))
    refused(nestsave.MismatchError, "disagree on w: rank 0 has uint8.*rank 3 has int8", {"w": tensor})
    refused(nestsave.MismatchError, "disagree on w", {"w": DTensor.from_local(counting(1 + RANK), LINE, [Shard(0)])})


def check_pieces_that_do_not_cover_a_tensor_are_named():
    state = {"a": 1} | ({"w": spread(counting(8), LINE, Shard(0))} if RANK != 1 else {})
    refused(nestsave.MismatchError, "do not cover w exactly: it has 8 elements, and those of rank 0, 2.* have 6", state)
    refused(nestsave.MismatchError, "do not cover w", {"w": spread(counting(4, 4), LINE, Shard(RANK % 2))})


def check_what_cannot_be_saved_is_named():
    partial = DTensor.from_local(counting(3), LINE, [Partial()])
    refused(nestsave.UnsupportedTypeError, "cannot save w .*Partial.*redistribute", {"w": partial})
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"cannot restore plain: .*Partial"):
        nestsave.load_into(DIRECTORY / "tensors", {"plain": partial}, select="plain")
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"cannot save w .*nestsave\.save_sharded"):
        nestsave.save(DIRECTORY / "never.nest", {"w": spread(counting(8), LINE, Shard(0))})


def check_a_failure_on_one_rank_reaches_all():
    full = OSError(errno.ENOSPC, "No space left on device")
    for victim in (0, 2):
        state = {"w": spread(counting(8) + 1, LINE, Shard(0))}
        told = "" if victim == RANK else f"failed on rank {victim}: "
        refused(nestsave.UnsupportedTypeError, f"{told}cannot save x", state | {"x": object() if told == "" else 0})
        options = {} if told else {"compression": "gzip"}
        refused(nestsave.NestsaveError if told else ValueError, f"{told}.*unknown compression", state, **options)

        effects = [mock.DEFAULT, mock.DEFAULT if told else full]  # the first is for the checkpoint before
        with mock.patch.object(data_files, "write", wraps=data_files.write, side_effect=effects):
            refused(nestsave.NestsaveError if told else OSError, f"{told}.*No space left", state)


def check_ranks_must_share_a_directory():
    (elsewhere := DIRECTORY / f"disk{RANK // 2}").mkdir(exist_ok=True)
    with pytest.raises(nestsave.NestsaveError, match="one directory that they share"):
        nestsave.save_sharded(elsewhere, spread(counting(8), LINE, Shard(0)))
    assert not (elsewhere / "root.nest").exists()


def check_a_description_may_be_larger_than_a_store_allows():
    state = [bytes([number]) * 1_000_000 for number in range(10)]
    nestsave.save_sharded(DIRECTORY / "large", state, durable=False)
    assert nestsave.load(DIRECTORY / "large") == state


def check_a_background_save_runs_beside_collectives():
    tensor, go = spread(counting(8, 3), LINE, Shard(0)), threading.Event()
    future = nestsave.save_async(DIRECTORY / "background", {"w": tensor}, progress=lambda *_: go.wait(60))
    tensor += 1
    assert torch.equal(tensor.full_tensor(), counting(8, 3) + 1) and not future.done()
    go.set()
    future.result()
    assert torch.equal(nestsave.load(DIRECTORY / "background")["w"], counting(8, 3))
    nestsave.save_async(DIRECTORY / "background", {"rank": RANK}, sharded=True).result()
    assert nestsave.load(DIRECTORY / "background") == {"rank": RANK}


def check_history():
    state = training(LINE, seed=0)
    with nestsave.History(DIRECTORY / "run", keep_last=1, keep_best=("loss", "min", 1)) as history:
        for number in (1, 2, 3):
            step(state)
            (history.save if number == 2 else history.save_async)(number, state, {"loss": number})
    assert history.steps() == [1, 3] and len(shards(DIRECTORY / "run")) == 2 * SIZE
    history.load_into(resumed := training(LINE, seed=1), step=1)
    assert_trained(resumed, 1)
    with pytest.raises(nestsave.MismatchError, match="rank 3 is saving step-00000005"):
        history.save(4 + (RANK == 3), state)
    with pytest.raises(nestsave.NestsaveError if RANK else FileExistsError, match="best step would be replaced"):
        history.save(1, state, {"loss": 9})
    assert history.steps() == [1, 3]


def check_incremental_history():
    history = nestsave.History(DIRECTORY / "tuning", incremental=True, keep_last=2, sharded=True, durable=False)
    frozen = spread(torch.ones(400, 1000), LINE, Shard(0))  # every rank's blocks are alike
    for number in range(4):
        history.save(number, {"frozen": frozen, "head": spread(counting(8) + number, LINE, Shard(0)), "rank": RANK})
    assert sum(path.stat().st_size for path in shards(DIRECTORY / "tuning")) < 1.1 * frozen.numel() * 4
    loaded = history.load()
    assert loaded["frozen"].all() and torch.equal(loaded["head"], counting(8) + 3) and loaded["rank"] == RANK


def check_saves_leave_nothing_in_the_store():
    store = distributed.distributed_c10d._get_default_store()
    distributed.barrier()
    before = store.num_keys()
    distributed.barrier()
    nestsave.save_sharded(DIRECTORY / "tidy", {"rank": RANK})
    distributed.barrier()
    assert store.num_keys() == before
    distributed.barrier()


def check_rank_0_may_exit_at_once():
    nestsave.save_sharded(DIRECTORY / "last", {"rank": RANK})


run_checks(globals())
os._exit(0)
