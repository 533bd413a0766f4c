"""Saves that show each way in which the library lays tensors out."""

import hashlib
from pathlib import Path
from typing import Any
from unittest import mock

import ml_dtypes
import numpy as np

import nestsave


def numbers(path: Path) -> None:
    names = "bool int8 int64 uint16 float16 float32 float64 complex64".split()
    state: dict[str, Any] = {name: np.array([[0, 1], [2, 3]]).astype(name) for name in names}
    state |= {"bfloat16": np.array([1.5, -2], ml_dtypes.bfloat16), "tie": state["float32"]}
    state |= {
        "scalar": np.array(2.5),
        "empty": np.zeros((0, 3), np.int32),
        "a/b": np.arange(6, dtype="u1").reshape(2, 3).T,
    }
    nestsave.save(path, state, metadata={"run": "first", "loss": [0.5, 0.25], 3: {"nested": (None, b"x")}})


def blocks(path: Path) -> None:
    nestsave.save(path, np.arange(1001, dtype=np.int32).reshape(7, 11, 13), chunk_bytes=500)


def _crowd() -> list[Any]:
    return [np.full(2 + number % 5, number, ("int32", "float64")[number % 2]) for number in range(300)]


def pools(path: Path) -> None:
    nestsave.save(path, _crowd(), chunk_bytes=1000)


def zstd_pools(path: Path) -> None:
    nestsave.save(path, _crowd(), chunk_bytes=1000, compression="zstd")


def zstd_chunks(path: Path) -> None:
    state = {name: np.arange(2501).astype(name) for name in ("uint8", "int16", "int32", "int64", "complex128")}
    state["noise"] = np.frombuffer(hashlib.shake_128(b"noise").digest(4099), np.uint8)
    nestsave.save(path, state, compression="zstd", chunk_bytes=2048)


def history(path: Path) -> None:
    run = nestsave.History(path.parent, incremental=True, compression="zstd", chunk_bytes=2**16)
    frozen, trained = np.arange(2**15, dtype=np.int32), np.zeros(2**15, np.int32)
    for step in (1, 2, 3):
        trained[-1] = step
        with mock.patch("time.time", return_value=1_700_000_000.0 + step):
            run.save(step, {"frozen": frozen, "trained": trained, "step": step}, {"loss": 1 / step})
