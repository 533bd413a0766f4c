"""What several test modules share."""

import collections
import dataclasses
import os
import struct
import subprocess
import sys
import textwrap
import types
from pathlib import Path

import numpy as np
from xxhash import xxh3_128_digest

from nestsave.packing import pack, unpack
from nestsave.store import header
from nestsave.store.reader import Reader

ROOT = Path(__file__).parent.parent


def assert_same(actual, expected):
    """Equal type, structure, order and bits."""
    pending = [(actual, expected)]
    while pending:
        a, b = pending.pop()
        assert type(a) is type(b), (type(a), type(b))
        library = type(b).__module__.partition(".")[0]
        if isinstance(b, np.ndarray | np.generic) or (library == "jaxlib"):
            assert (a.dtype, a.shape) == (b.dtype, b.shape)
            if b.dtype.hasobject:
                pending.append((a.tolist(), b.tolist()))
            else:
                assert np.asarray(a).tobytes() == np.asarray(b).tobytes()
        elif library == "torch" and hasattr(b, "requires_grad"):
            assert (a.dtype, a.shape, a.requires_grad) == (b.dtype, b.shape, b.requires_grad)
            assert torch_bytes(a) == torch_bytes(b)
        elif isinstance(b, float | complex):
            assert struct.pack("dd", a.real, a.imag) == struct.pack("dd", b.real, b.imag)
        elif isinstance(b, dict):
            pending.append((list(a.items()), list(b.items())))
        elif isinstance(b, list | tuple | collections.deque):
            assert len(a) == len(b)
            pending += zip(a, b)
        elif dataclasses.is_dataclass(type(b)):
            pending += [(getattr(a, f.name), getattr(b, f.name)) for f in dataclasses.fields(b)]
        elif isinstance(b, types.SimpleNamespace):
            pending.append((vars(a), vars(b)))
        else:
            assert a == b


def torch_bytes(tensor):
    torch = sys.modules["torch"]
    dense = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def run(code, *args, env=None, check=True):
    """Run Python in a new process."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, (ROOT, ROOT / "tests")))} | (env or {})
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)
    assert not check or result.returncode == 0, result.stderr
    return result


def weights(*shape, dtype=np.float32, seed=0):
    return (np.random.default_rng(seed).standard_normal(shape) * 0.02).astype(dtype)


def blocks(path):
    with Reader(path) as reader:
        return [reader.index.block(number) for number in range(len(reader.index.blocks))]


def flip(path, offset):
    with open(path, "r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 0x10]))


def forge(path, **changes):
    """Edit a file's tables in place with `schema=`, `nodes=` or `index=` functions, and make the checksums right."""
    data = bytearray(path.read_bytes())
    old = header.decode(bytes(data[:1024]), len(data))
    tables = []
    for name, table in zip(header.TABLES, old.tables):
        value = unpack(data[table.offset : table.offset + table.length])
        changes.get(name, id)(value)
        tables.append(header.Table(len(data), len(packed := pack(value)), xxh3_128_digest(packed)))
        data += packed
    data[: header.SIZE] = header.Header(len(data), tuple(tables), old.rest_checksum).encode()
    path.write_bytes(data)
