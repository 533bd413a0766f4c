import math
import os
import random
import shutil
import subprocess
import sys
import time

import numpy as np
import pytest
import torch
from support import ROOT, blocks, flip, weights

import nestsave
from nestsave import History
from nestsave.store import commit, places


@pytest.fixture(params=[False, True], ids=["plain", "incremental"])
def history(request, tmp_path):
    return lambda **options: History(tmp_path / "runs/a", incremental=request.param, **options)


def test_without_a_policy_every_step_is_a_file_that_stays(history):
    assert (history().steps(), history().latest()) == ([], None)
    with pytest.raises(FileNotFoundError, match="history is empty"):
        history().load()
    with history(metadata={"run": "a"}) as run:
        for step in (0, 5, np.int64(10**9)):
            run.save_async(step, {"w": np.full(3, step)})
    assert (history().steps(), history().latest()) == ([0, 5, 10**9], 10**9)
    assert history().load(at="w")[0] == 10**9
    with nestsave.open(run.path(5)) as file:
        assert (file["w"][0], file.metadata["run"]) == (5, "a")
    with pytest.raises(FileNotFoundError, match=r"No step 6: .* 5, 0"):
        run.load(6)


@pytest.mark.parametrize(
    "policy, kept",
    [
        ({"keep_last": 2}, [6, 7]),
        ({"keep_every": 3}, [0, 3, 6, 7]),
        ({"keep_best": ("loss", "min", 2)}, [2, 4, 7]),
        ({"keep_best": ("loss", "max", 1), "keep_last": 2, "keep_every": 4}, [0, 4, 5, 6, 7]),
    ],
)
def test_retention_also_across_processes(history, policy, kept):
    for step, loss in enumerate([math.nan, 3, torch.tensor(1.0), None, 1, 9, 1, 4]):
        history(**policy).save(step, step, None if loss is None else {"loss": loss})
    assert history().steps() == kept
    assert history(keep_best=("loss", "min", 1)).best() == (2 if 2 in kept else 4 if 4 in kept else 6)


def test_recency_is_the_order_of_saving(history, tmp_path):
    for step in (500, 700, 900, 600):
        history(keep_last=3).save(step, step)
    copy = History(shutil.copytree(tmp_path / "runs/a", tmp_path / "copy", copy_function=shutil.copy))
    assert (copy.steps(), copy.latest(), copy.load()) == ([600, 700, 900], 600, 600)


def test_resume_in_place(history):
    model = torch.nn.Linear(2, 2)
    history().save(3, {"model": model, "epoch": 1})
    target = {"model": torch.nn.Linear(2, 2), "epoch": 0}
    assert "model/weight" in history().load_into(target).loaded
    assert (target["model"].weight.tolist(), target["epoch"]) == (model.weight.tolist(), 1)


def test_a_best_step_is_not_replaced_by_a_worse_one(history):
    run = history(keep_best=("loss", "min", 1))
    run.save(1, "best", {"loss": 1})
    for metrics in ({"loss": 2}, None):
        with pytest.raises(FileExistsError, match="best step"):
            run.save(1, "worse", metrics)
    assert run.load(run.best()) == "best"
    run.save(1, "better", {"loss": 0.5})
    assert run.load(run.best()) == "better"


def test_other_files_are_never_touched(history, tmp_path):
    run = history(keep_last=1)
    run.save(1, weights(9))
    directory = tmp_path / "runs/a"
    shutil.copy(run.path(1), directory / "mine.nest")
    nestsave.save(run.path(2), "mine")
    (directory / "data-notes.nestdata").write_text("mine")
    with pytest.raises(FileExistsError, match="did not write"):
        run.save(2, None)
    run.save(3, None)
    assert run.steps() == [3]
    assert (nestsave.load(run.path(2)), (directory / "data-notes.nestdata").read_text()) == ("mine", "mine")
    assert nestsave.load(directory / "mine.nest").shape == (9,)


def test_a_failed_save_removes_nothing_and_leaves_nothing(history, tmp_path, monkeypatch):
    run = history(keep_last=1)
    run.save(1, weights(9))
    before, replace = set(os.listdir(tmp_path / "runs/a")), os.replace
    monkeypatch.setattr(os, "replace", lambda old, new: 1 / 0 if new.endswith(".nest") else replace(old, new))
    with pytest.raises(ZeroDivisionError), run:
        run.save_async(2, weights(9, seed=1))
    assert set(os.listdir(tmp_path / "runs/a")) == before


@pytest.mark.parametrize("length", [0, 2000, None])
@pytest.mark.parametrize("order", [(1, 2, 3), (3, 2, 1), (1, 3, 2, 1)])
def test_a_damaged_newest_step_is_never_passed_over(tmp_path, length, order):
    run = History(tmp_path)
    for step in order:
        run.save(step, weights(2000))
    newest = run.path(order[-1])
    flip(newest, blocks(newest)[0].offset) if length is None else os.truncate(newest, length)
    assert run.latest() == order[-1]
    with pytest.raises(nestsave.CorruptFileError, match="newest good step is 2"):
        History(tmp_path).load()
    run.save(9, "next")
    assert run.load() == "next"


def test_a_truncated_old_step_does_not_stop_a_resume(tmp_path):
    run = History(tmp_path)
    for step in (1, 2):
        run.save(step, step)
    os.truncate(run.path(1), 1000)
    assert run.load() == 2


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_best": ("loss", "low", 1)}, {"compression": "x"}])
def test_bad_options(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        History(tmp_path, **options)


def test_a_misspelt_metric_is_pointed_out(tmp_path):
    with pytest.warns(UserWarning, match="keep_best uses 'val_loss'"):
        History(tmp_path, keep_best=("val_loss", "min", 1)).save(1, 1, {"val/loss": 1})


LOOP = """
import sys, numpy as np, nestsave
run = nestsave.History(sys.argv[1], keep_last=2, keep_every=5, incremental=sys.argv[2] == "True")
step = run.latest() or 0
while True:
    step += 1
    run.save(step, {"frozen": np.arange(30_000), "slow": np.full(70_000, step // 4), "fast": np.full(9000, step)})
    print(step, flush=True)
"""


@pytest.mark.parametrize("incremental", [False, True])
def test_killing_a_loop_of_saves_loses_nothing(tmp_path, incremental):
    delays, acknowledged = random.Random(0), set()
    for _ in range(12):
        command = [sys.executable, "-c", LOOP, tmp_path, str(incremental)]
        with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as loop:
            acknowledged.add(int(loop.stdout.readline()))
            time.sleep(delays.random() * 0.05)
            loop.kill()
            acknowledged.update(map(int, loop.stdout.read().split()))
        run = History(tmp_path)
        assert {max(acknowledged)} | {step for step in acknowledged if step % 5 == 0} <= set(run.steps())
        for step in run.steps():
            nestsave.verify(run.path(step))
            assert run.load(step)["fast"][0] == step
    History(tmp_path, keep_last=1).save(10**6, None)
    assert os.listdir(tmp_path) == ["step-01000000.nest"]


def test_a_signal_handler_can_save_during_a_save(history):
    def interrupt(done, total):
        if not run.steps() and not interrupted:
            interrupted.append(True)
            run.save(99, weights(9, seed=1))

    interrupted = []
    run = history(progress=interrupt, threads=1)
    run.save(1, weights(9))
    assert [run.load(step).shape for step in (1, 99)] == [(9,), (9,)]


def test_metadata_is_taken_at_the_call(history):
    metadata = {"epoch": 0}
    run = history(metadata=metadata)
    run.save(5, 1)
    with run, commit.locked(places.of(run.path(0).parent)):
        run.save_async(0, 1)
        metadata["epoch"] = 1
    with nestsave.open(run.path(0)) as file:
        assert file.metadata["epoch"] == 0


def test_text_under_a_steps_name_is_not_replaced(tmp_path):
    run = History(tmp_path)
    run.path(5).write_text("my notes")
    with pytest.raises(FileExistsError, match="did not write"):
        run.save(5, 1)


@pytest.mark.parametrize("incremental", [False, True])
def test_a_reader_follows_a_running_job(tmp_path, incremental):
    command = [
        sys.executable,
        "-c",
        LOOP.replace("keep_last=2, keep_every=5", "keep_last=1"),
        tmp_path,
        str(incremental),
    ]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=ROOT) as loop:
        try:
            loop.stdout.readline()
            seen = [History(tmp_path).load()["fast"][0] for _ in range(150)]
        finally:
            loop.kill()
    assert seen == sorted(seen)
