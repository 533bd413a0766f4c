"""Real jobs on this machine, and then one plain process on what they saved."""

import json
import shutil
import signal

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from sharding.launching import assert_passed, checks, launch
from support import blocks, flip

import nestsave
from nestsave.cli import main

KILLED = "check_a_killed_rank_leaves_the_old_checkpoint"
ROWS = np.arange(300_000, dtype=np.float32).reshape(600, 500)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("jobs")


@pytest.fixture(scope="module")
def four_ranks(directory):
    return launch("four_ranks", 4, directory)


@pytest.fixture(scope="module")
def jax_ranks(directory, four_ranks):
    return launch("jax_ranks", 2, directory)


@pytest.fixture(scope="module", params=[0, 1], ids="killing_rank_{}".format)
def three_ranks(directory, jax_ranks, request):
    return request.param, launch("three_ranks", 3, directory, request.param)


@pytest.fixture
def saved(directory, four_ranks, tmp_path):
    """A copy of a checkpoint that four ranks saved."""
    return lambda name: shutil.copytree(directory / name, tmp_path / name)


@pytest.mark.parametrize("check", checks("four_ranks"))
def test_four_torch_ranks(four_ranks, check):
    assert_passed(four_ranks, check)


@pytest.mark.parametrize("check", checks("jax_ranks"))
def test_two_jax_processes(jax_ranks, check):
    assert_passed(jax_ranks, check)


@pytest.mark.parametrize("check", [check for check in checks("three_ranks") if check != KILLED])
def test_three_torch_ranks(three_ranks, check):
    assert_passed(three_ranks[1], check)


def test_a_killed_rank_leaves_the_old_checkpoint_and_the_next_save_tidies_up(three_ranks, directory):
    victim, results = three_ranks
    assert results[victim][0] == -signal.SIGKILL
    assert_passed([result for rank, result in enumerate(results) if rank != victim], KILLED)
    nestsave.verify(checkpoint := directory / f"killed{victim}")
    nestsave.save_sharded(checkpoint, np.ones(3))
    assert len(list(checkpoint.iterdir())) == 2


@pytest.mark.parametrize("mmap", [False, True])
def test_one_process_loads_whole_tensors(saved, mmap):
    state = nestsave.load(saved("tensors"), mmap=mmap)
    grid = torch.arange(120.0).reshape(12, 10)
    assert np.array_equal(state["rows"], ROWS) and torch.equal(state["columns"], grid.bfloat16())
    assert isinstance(state["grid"], torch.nn.Parameter) and torch.equal(state["grid"], grid)
    assert (state["scalar"].item(), state["step"]) == (2.5, 7)


def test_ties_survive(saved):
    model = nestsave.load(saved("fsdp"), at="model")
    assert model["1.weight"] is model["2.weight"]


def test_open_slices_across_pieces(saved):
    with nestsave.open(saved("tensors")) as file:
        assert file.metadata == {"from": 0} and file["rows"].shape == (600, 500)
        assert np.array_equal(file["rows"][140:460:7, ::-3], ROWS[140:460:7, ::-3])
        assert file["grid"][7, 4:6].tolist() == [74, 75]


def test_the_commands_take_the_directory(saved, tmp_path):
    def command(*arguments):
        result = CliRunner().invoke(main, list(map(str, arguments)))
        assert result.exit_code == 0, result.output
        return result.output

    facts = json.loads(command("inspect", checkpoint := saved("tensors"), "--json", "--stats"))
    assert facts["tensors"] == 5 and facts["file_bytes"] == sum(file.stat().st_size for file in checkpoint.iterdir())
    assert "ok" in command("verify", checkpoint)
    command("convert", checkpoint, tmp_path / "whole.nest")
    command("diff", checkpoint, tmp_path / "whole.nest")
    assert nestsave.load(tmp_path / "whole.nest", at="grid").flatten().tolist() == list(range(120))


def test_without_a_template_the_values_of_all_ranks_return(saved, tmp_path):
    nestsave.convert(checkpoint := saved("own"), tmp_path / "own.nest")
    for source in (checkpoint, tmp_path / "own.nest"):
        state = nestsave.load(source)
        assert state["data"] == {"epoch": 3, "position": [0, 100, 200, 300], "queue": [[n] * n for n in range(4)]}
        assert state["some"] == [None, 1, None, 3] and list(map(str, state["zero"])) == ["0.0", *["-0.0"] * 3]
        assert np.isnan(state["nan"]) and state["same"].shape == (4,) and len(state["rng"]) == len(state["python"]) == 4
        assert nestsave.load(source, at="data", from_rank=1) == {"epoch": 3, "position": 100, "queue": [1]}


def test_with_a_template_they_are_a_mismatch_unless_left_out_or_chosen(saved):
    checkpoint, like = saved("own"), {"epoch": 0, "position": 0}
    with pytest.raises(nestsave.MismatchError, match=r"1 saved for each rank(.|\n)*position.*from_rank="):
        nestsave.load(checkpoint, at="data", like=like, unexpected="ignore")
    assert list(nestsave.compare(checkpoint, like, at="data", select="!queue").mismatched) == ["position"]
    assert nestsave.load(checkpoint, at="data", like=like, select="epoch", missing="keep") == like | {"epoch": 3}
    assert nestsave.load(checkpoint, at="data", like={"epoch": 0}, unexpected="ignore") == {"epoch": 3}
    assert nestsave.load(checkpoint, at="data", like=like, select="!queue", from_rank=3)["position"] == 300
    with pytest.raises(nestsave.MismatchError, match="from_rank=4 does not exist: ranks 0 to 3"):
        nestsave.load(checkpoint, from_rank=4)
    with pytest.raises(ValueError, match="from_rank"):
        nestsave.load(checkpoint, from_rank=-1)


@pytest.mark.parametrize("read", [nestsave.load, nestsave.verify])
def test_a_missing_or_foreign_shard_is_named(saved, read):
    checkpoint = saved("tensors")
    (shard := sorted(checkpoint.glob("*.nestdata"))[2]).unlink()
    with pytest.raises(nestsave.CorruptFileError, match=f"{shard.name} is missing"):
        read(checkpoint)
    shutil.copy(sorted(saved("fsdp").glob("*.nestdata"))[2], shard)
    with pytest.raises(nestsave.CorruptFileError, match=f"{shard.name} comes from another save"):
        read(checkpoint)


def test_a_missing_shard_leaves_the_target_as_it_was(saved):
    sorted((checkpoint := saved("tensors")).glob("*.nestdata"))[-1].unlink()
    with pytest.raises(nestsave.CorruptFileError, match=r"is missing.*Nothing was changed"):
        nestsave.load_into(checkpoint, target := np.zeros_like(ROWS), at="rows")
    assert not target.any()


def test_a_damaged_piece_names_its_tensor(saved):
    shard = sorted((checkpoint := saved("tensors")).glob("*.nestdata"))[1]
    flip(shard, blocks(shard)[0].offset)
    with pytest.raises(nestsave.CorruptFileError) as caught:
        nestsave.verify(checkpoint)
    assert caught.value.paths == ["rows"]
    assert nestsave.load(checkpoint, select="!rows")["step"] == 7


def test_verify_checks_a_shard_outside_its_blocks(saved):
    flip(shard := sorted((checkpoint := saved("tensors")).glob("*.nestdata"))[1], 600)
    with pytest.raises(nestsave.CorruptFileError, match=shard.name):
        nestsave.verify(checkpoint)
