"""Small states that have every kind of node between them, each with the options to save it with."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import pathlib
import random
import sys
import uuid
import zoneinfo
from typing import Any

import ml_dtypes
import numpy as np

import nestsave

Saved = tuple[Any, dict[str, Any]]
Pair = collections.namedtuple("Pair", "w b")
Mode = enum.Enum("Mode", "TRAIN TEST")
Bits = enum.IntFlag("Bits", "A B")
_W = np.arange(6, dtype="f4").reshape(2, 3)


@dataclasses.dataclass
class Layer:
    w: Any


class Config(dict[str, Any]):
    pass


def tensors() -> list[Saved]:
    odd = [np.zeros((0, 3)), np.array(1, ml_dtypes.bfloat16), np.zeros(2, "u1,(2,)>f4"), np.array(["ab"])]
    ramp = np.arange(900, dtype="f4").reshape(30, 30)
    return [
        ({"w": _W, "tied": _W, "odd": odd}, {"chunk_bytes": 16, "metadata": {"step": 1, "tags": ["a"]}}),
        ({"w": ramp, "z": np.zeros(2500, "u1")}, {"compression": "zstd", "chunk_bytes": 1000}),
    ]


def trees() -> list[Saved]:
    moment = datetime.datetime(2020, 1, 2, tzinfo=zoneinfo.ZoneInfo("UTC"))
    ordered = collections.OrderedDict({"a.w": _W})
    vars(ordered)["_metadata"] = {"": 1}
    found = [
        {0: None, (1, "a"): 1.5, Mode.TEST: b"x", frozenset({1}): 2**70, None: (True, [])},
        [1j, bytearray(b"a"), ..., range(3), {1, "a"}, int, Bits.A | Bits.B, slice(1, None)],
        [moment, moment.date(), datetime.time(1, tzinfo=datetime.UTC), datetime.timedelta(1)],
        [decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=1), pathlib.Path("a")],
        [np.float32(1), np.str_("a"), np.dtype("i2,f4"), np.float16, np.datetime64(1, "s")],
        [random.Random(0), np.random.default_rng(0), np.random.RandomState(0), np.random.Philox(0)],
        [Pair(_W, 1), Layer(_W), nestsave.record("R", ["w", "σ²"])(_W, ()), argparse.Namespace(w=1)],
        [
            ordered,
            Config(w=_W),
            collections.deque([1], 2),
            collections.defaultdict(list, w=1),
            collections.Counter("a"),
        ],
        [np.ma.masked_less(_W, 2), np.array([1, "a"], object), np.rec.array([(1, 2.0)])],
        [functools.partial(max, 1, key=abs), nestsave.ravel({"w": _W})[1]],
    ]
    if torch := sys.modules.get("torch"):
        model = torch.nn.Linear(2, 1)
        model.load_state_dict({"weight": torch.ones(1, 2), "bias": torch.ones(1)})
        found.append([model, torch.optim.Adam(model.parameters()), model.weight])
        found.append([torch.eye(2).to_sparse(), torch.eye(2).to_sparse_csr(), torch.ones(2, requires_grad=True)])
        found.append([torch.float16, torch.device("cpu"), torch.Size([1]), torch.strided, torch.Generator()])
    if jax := sys.modules.get("jax"):
        found.append([jax.numpy.ones(2), jax.numpy.asarray(1.0), jax.random.key(0), jax.numpy.float32])
    return [(state, {}) for state in found]
