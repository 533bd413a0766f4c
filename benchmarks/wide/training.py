"""Rows for the checkpoints of a training run."""

import functools
import itertools
import warnings
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy as np

import nestsave
from benchmarks.harness import OURS, THREADS, delete, remove
from benchmarks.peers import FORMATS, as_numpy
from benchmarks.wide import guarantees, states
from benchmarks.wide.case import Case
from benchmarks.wide.race import Contender

_POOL = ThreadPoolExecutor(THREADS)


def save_async(case: Case) -> list[Contender]:
    """Only the time for which the caller is blocked counts, so a peer's checksum would add nothing."""
    path, pickle = case.output(), FORMATS["pickle"]()
    copies = {name: array.copy() for name, array in as_numpy(case.state).items()}

    def snapshot(each: Any) -> Future[None]:
        list(each(np.copyto, copies.values(), as_numpy(case.state).values()))
        return _POOL.submit(guarantees.synced, path, functools.partial(pickle.save, state=copies))

    def contender(name: str, start: Any, saved_as: str, finish: Any = Future.result) -> Contender:
        load = case.format(saved_as).load
        return Contender(name, start, None, lambda: remove(path), finish, lambda _: case.equals(load(path)), path)

    contenders = [
        contender(OURS, lambda: nestsave.save_async(path, case.state), OURS),
        contender("baseline: copy into kept arrays", lambda: snapshot(map), "pickle"),
        contender("baseline: threads copy into kept arrays", lambda: snapshot(_POOL.map), "pickle"),
    ]
    if "torch.save" in case.peers:
        import torch.distributed.checkpoint as dcp

        warnings.filterwarnings("ignore", "torch.distributed is")
        contenders.append(contender("torch DCP", lambda: dcp.async_save(case.state, checkpoint_id=path), "torch DCP"))
    if "Orbax" in case.peers:
        import orbax.checkpoint as ocp

        orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
        start = functools.partial(orbax.save, path, case.state)
        contenders.append(
            Contender("Orbax", start, None, lambda: remove(path), lambda _: orbax.wait_until_finished(), path=path)
        )
    return contenders


def history(case: Case, *, incremental: bool) -> list[Contender]:
    """A step in steady state, with the last hundredth of the tensors changed. Only the latest step is kept."""
    state, steps = dict(case.state), itertools.count()
    trained = list(state)[-max(len(state) // 100, 1) :]

    def train() -> None:
        state.update({name: state[name] + 1 for name in trained})

    def peer(name: str) -> Contender:
        directory, (save, load) = case.output(f" {name}"), case.format(name)
        remove(directory)
        directory.mkdir()

        def step(commit: Any) -> None:
            older = list(directory.iterdir())
            commit(directory / str(next(steps)), functools.partial(save, state=state))
            for path in older:
                delete(path)

        step(guarantees.synced)
        return Contender(
            name,
            lambda: step(guarantees.synced),
            lambda: step(guarantees.committed),
            train,
            check=lambda _: states.same(load(*directory.iterdir()), state),
            path=directory,
        )

    remove(case.output())
    run = nestsave.History(case.output(), keep_last=1, incremental=incremental)
    for _ in range(1 + incremental):  # the first step that reuses blocks also verifies them
        run.save(next(steps), state)
    ours = Contender(
        OURS,
        lambda: run.save(next(steps), state),
        before=train,
        check=lambda _: states.same(run.load(), state),
        path=case.output(),
    )
    return [ours, peer("pickle"), peer("safetensors" if case.library == "torch" else "safetensors.numpy")]
