"""Real processes, killed or interrupted."""

import json
import os
import signal
import threading
import time

import numpy as np
import pytest
from effort import scaled, tally
from support import run

import nestsave
from nestsave.store.workers import Crew

KILLER = "import sys; from store.killer import main; main(*sys.argv[1:])"


@pytest.mark.parametrize("name", ["plain", "compressed", "direct", "history", "incremental", "sharded", "convert"])
def test_a_kill_at_any_moment_keeps_a_whole_version_and_the_next_save_tidies_up(tmp_path, name):
    outcomes = json.loads(run(KILLER, name, tmp_path, int(signal.SIGKILL), scaled(12, 100)).stdout)
    assert outcomes.get("with leftovers"), "no kill came during a save"
    tally.update({f"kills: {outcome}": count for outcome, count in outcomes.items()})


@pytest.fixture
def ctrl_c():
    """Sends the main thread a real SIGINT."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda: signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
    signal.signal(signal.SIGINT, before)


LARGE = 128 << 20
ACTIONS = {
    "save": lambda path, **options: nestsave.save(path, np.zeros(LARGE, "u1"), **options),
    "compress": lambda path, **options: nestsave.save(path, np.zeros(LARGE, "u1"), compression="zstd", **options),
    "convert": lambda path, **options: nestsave.convert(path, path.with_suffix(".safetensors"), **options),
    "load": nestsave.load,
    "load_into": lambda path, **options: nestsave.load_into(path, np.empty(LARGE, "u1"), **options),
    "verify": nestsave.verify,
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    nestsave.save(path := tmp_path_factory.mktemp("large") / "state.nest", np.ones(LARGE, "u1"), durable=False)
    yield path
    path.unlink()


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("action", ACTIONS)
def test_ctrl_c_stops_the_work_early_and_changes_nothing(large, ctrl_c, action, threads):
    def progress(done, total):
        if done:
            seen.append(done)
            if len(seen) == 1:
                ctrl_c()
            time.sleep(0.05)  # so that a helper cannot do all before the main thread is scheduled

    seen, before = [], large.stat()
    with pytest.raises(KeyboardInterrupt):
        ACTIONS[action](large, threads=threads, progress=progress)
    assert max(seen) < LARGE
    assert os.listdir(large.parent) == [large.name]
    assert (large.stat().st_ino, large.stat().st_mtime_ns) == (before.st_ino, before.st_mtime_ns)
    tally["Ctrl-C"] += 1


def test_no_helper_works_on_after_ctrl_c_is_raised(ctrl_c):
    def work(number, job):
        both_work.wait(60)
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.05)  # until the main thread waits for this one
            ctrl_c()
            time.sleep(0.1)
            finished.append(number)

    both_work, finished = threading.Barrier(2), []
    with pytest.raises(KeyboardInterrupt):
        Crew(range(2), 2).run(work)
    assert finished


@pytest.mark.parametrize("name", ["direct", "incremental", "sharded"])
def test_ctrl_c_at_any_moment_keeps_a_whole_version(tmp_path, name):
    tally["Ctrl-C"] += sum(json.loads(run(KILLER, name, tmp_path, int(signal.SIGINT), scaled(12, 100)).stdout).values())
