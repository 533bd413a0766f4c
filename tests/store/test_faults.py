"""Break each call that a save makes to the file system, one at a time."""

import contextlib
import errno
import itertools
import os
import resource
import threading

import numpy as np
import pytest
from effort import scaled, tally
from store.injection import Injector, disk_full
from store.scenarios import SCENARIOS, Converted

import nestsave

NEVER_IGNORED = {"write", "truncate", "sync", "rename"}


@pytest.fixture(params=SCENARIOS)
def scenario(request, tmp_path):
    scenario = SCENARIOS[request.param](tmp_path)
    for version in range(3):  # so that a History has a step to drop
        scenario.saver(version)()
    return scenario


def watched(scenario, version):
    save = scenario.saver(version)
    with Injector().active() as injector:
        save()
    return injector


class Fault:
    """Strikes at the call of one kind with one number."""

    def __init__(self, how, kind, number):
        self.how, self.kind, self.number, self.struck = how, kind, number, False

    def __call__(self, kind, number, call):
        if (kind, number) == (self.kind, self.number):
            self.struck = True
            if self.how != "interrupt":
                raise disk_full()
            call()
            raise KeyboardInterrupt
        if self.struck and self.how == "all fail from then on":
            raise disk_full()
        return call()


@pytest.mark.parametrize("how", ["one fails", "all fail from then on", "interrupt"])
def test_breaking_any_call_leaves_one_whole_version(scenario, how):
    old = 3
    kinds = watched(scenario, old).counts
    assert {"open", "rename"} <= kinds.keys()
    for kind in kinds:
        for number in itertools.count():
            before, save, fault, error = scenario.names(), scenario.saver(old + 1), Fault(how, kind, number), None
            try:
                with Injector(fault).active():
                    save()
            except (OSError, KeyboardInterrupt) as caught:
                error = caught
            if not fault.struck:
                assert error is None
                old += 1
                break
            where, version = (kind, number), scenario.version()
            assert version in ((old, old + 1) if error else (old + 1,)), where
            assert isinstance(error, KeyboardInterrupt) == (how == "interrupt"), where
            assert error or kind not in NEVER_IGNORED, where
            if isinstance(error, OSError):
                assert error.errno == errno.ENOSPC, where
                assert str(error.filename).startswith(str(scenario.root)) and "-tmp" not in str(error), where
            if version == old and how != "all fail from then on" and kind != "unlink":
                assert scenario.names() == before, where
            assert not any(thread.name == "nestsave" for thread in threading.enumerate()), where
            scenario.saver(old := old + 2)()
            assert not scenario.leftovers(), where
            tally[f"faults injected: {'interrupt' if how == 'interrupt' else kind}"] += 1


def test_the_injector_sees_every_kind_of_call(tmp_path):
    direct, incremental = SCENARIOS["direct"](tmp_path), SCENARIOS["incremental"](tmp_path)
    assert watched(direct, 0).counts.keys() >= {"open", "lock", "fallocate", "write", "truncate", "sync", "rename"}
    assert [watched(incremental, version) for version in range(4)][-1].counts["unlink"] >= 2


def test_a_power_cut_at_any_moment_would_keep_a_whole_version(scenario):
    if not scenario.options.get("durable", True):
        pytest.skip("it does not promise that")
    folder, synced, lasting = scenario.folder.stat().st_ino, set(), True
    log = watched(scenario, 3).log
    for kind, file in log:
        if kind in ("write", "truncate"):
            synced.discard(file)
        elif kind == "sync":
            synced.add(file)
            lasting |= file == folder
        elif kind == "rename":
            assert file in synced and lasting  # a root must not outlast the name of its data file
            lasting = False
        elif kind == "unlink":
            assert lasting
    assert lasting and "rename" in dict(log)


def test_short_writes_are_continued(scenario, monkeypatch):
    save, real = scenario.saver(3), os.pwrite
    monkeypatch.setattr(os, "pwrite", lambda file, data, at: real(file, data[: len(data) // 2 + 1], at))
    save()
    assert scenario.version() == 3


@contextlib.contextmanager
def room_for(nbytes):
    """The kernel itself cuts a write short and fails the next, also inside other libraries."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def assert_full_disk_changes_nothing(scenario):
    before, save = scenario.names(), scenario.saver(3)
    # The next save writes a file of about the size of the last one's that holds its tensors.
    size = min(file.stat().st_size for file in list(scenario.folder.glob("*.nestdata")) or scenario.folder.iterdir())
    for room in np.linspace(0, size * 0.9, scaled(8, 60), dtype=int).tolist():
        with pytest.raises(OSError) as caught, room_for(room):
            save()
        assert caught.value.errno == errno.EFBIG and str(caught.value.filename).startswith(str(scenario.folder))
        assert (scenario.version(), scenario.names()) == (2, before)
        tally["faults injected: full disk"] += 1


def test_a_disk_that_fills_at_any_point_changes_nothing(scenario):
    assert_full_disk_changes_nothing(scenario)


def test_a_disk_that_fills_under_torchs_writer_changes_nothing(tmp_path):
    scenario = Converted(tmp_path, "out.pt")
    scenario.saver(2)()
    assert_full_disk_changes_nothing(scenario)


def test_a_failed_export_of_shards_never_mixes_two_versions(tmp_path):
    scenario = Converted(tmp_path, "out.safetensors.index.json", shard_bytes=1)
    for number in range(4):
        scenario.saver(0)()
        save = scenario.saver(1)
        with pytest.raises(OSError), Injector(Fault("one fails", "rename", number)).active():
            save()
        assert not scenario.path.exists() or scenario.version() == 0
        with pytest.raises(nestsave.NestsaveError) if not scenario.path.exists() else contextlib.nullcontext():
            nestsave.convert(scenario.folder, tmp_path / "back.nest")
        tally["faults injected: rename"] += 1
