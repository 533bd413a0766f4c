"""Each format's fastest way to save a flat dict of tensors, and to load it into memory that the process owns.

Run as a program, this times one load in a fresh process, after the imports.
"""

import os
import pickle
import sys
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import msgpack
import numpy as np
import safetensors.numpy
import safetensors.torch
import torch
import torch.utils.serialization
import zstandard

import nestsave
from benchmarks.harness import OURS, THREADS, sync, timed

State = dict[str, Any]


class Format(NamedTuple):
    save: Callable[[Path, State], object]
    load: Callable[[Path], object]


def as_numpy(state: State) -> State:
    """Views, with bfloat16 as integers."""
    first = next(iter(state.values())) if isinstance(state, dict) else None
    if hasattr(first, "addressable_shards"):
        return {name: np.asarray(array) for name, array in state.items()}
    if not torch.is_tensor(first):
        return state
    return {name: (t.view(torch.int16) if t.dtype == torch.bfloat16 else t).numpy() for name, t in state.items()}


def _save_h5py(path: Path, state: State) -> None:
    with h5py.File(path, "w", libver="latest") as file:
        for name, array in as_numpy(state).items():
            file[name] = array


def _load_h5py(path: Path) -> State:
    with h5py.File(path) as file:
        return {name: dataset[...] for name, dataset in file.items()}


def _save_pickle(path: Path, state: State) -> None:
    with open(path, "wb") as file:
        pickle.dump(as_numpy(state), file, protocol=5)


def _load_pickle(path: Path) -> State:
    with open(path, "rb") as file:
        return pickle.load(file)


def _save_zstd(path: Path, state: State) -> None:
    with zstandard.open(path, "wb", zstandard.ZstdCompressor(1, threads=THREADS)) as file:
        pickle.dump(as_numpy(state), file, protocol=5)


def _load_zstd(path: Path) -> State:
    with zstandard.open(path, "rb") as file:
        return pickle.load(file)


def _save_npz(path: Path, state: State) -> None:
    with open(path, "wb") as file:
        np.savez(file, **as_numpy(state))


def _load_npz(path: Path) -> State:
    with np.load(path) as file:
        return dict(file)


def _save_torch(path: Path, state: State) -> None:
    """Without the CRC, which `torch.load` does not check."""
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        torch.save(state, path)


def _flax() -> Format:
    from flax import serialization

    return Format(
        lambda path, state: path.write_bytes(serialization.msgpack_serialize(dict(as_numpy(state)), in_place=True)),
        lambda path: serialization.msgpack_restore(path.read_bytes()),
    )


def _orbax() -> Format:
    import orbax.checkpoint as ocp

    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    return Format(lambda path, state: checkpointer.save(path, as_numpy(state)), checkpointer.restore)


def _dcp() -> Format:
    import torch.distributed.checkpoint as dcp

    warnings.filterwarnings("ignore", "torch.distributed is")

    def load(path: Path) -> State:
        entries = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
        state = {name: torch.empty(entry.size, dtype=entry.properties.dtype) for name, entry in entries.items()}
        dcp.load(state, checkpoint_id=path)
        return state

    return Format(lambda path, state: dcp.save(state, storage_writer=dcp.FileSystemWriter(path, thread_count=2)), load)


def _zipnn() -> Format:
    """Tensor by tensor, as its safetensors plug-in works, with its own threads."""
    from zipnn import ZipNN

    def save(path: Path, state: State) -> None:
        with open(path, "wb") as file:
            for name, tensor in state.items():
                packed = tensor.is_floating_point() and tensor.ndim > 0
                codec = ZipNN(input_format="torch", threads=THREADS)
                # It reorders the bits of its input in place, so a model that is still needed must be copied.
                data = codec.compress(tensor.clone()) if packed else pickle.dumps(tensor)
                pickle.dump((name, packed, len(data)), file)
                file.write(data)

    def load(path: Path) -> State:
        state = {}
        with open(path, "rb") as file:
            while file.peek(1):
                name, packed, length = pickle.load(file)
                decode = ZipNN(input_format="torch", threads=THREADS).decompress if packed else pickle.loads
                state[name] = decode(file.read(length))
        return state

    return Format(save, load)


def _cloned(path: Path) -> State:
    return {name: tensor.clone() for name, tensor in safetensors.torch.load_file(path).items()}


def _copied(path: Path) -> State:
    """Only the torch reader gives views of the mapped file, and only NumPy asks for huge pages to copy them to."""
    return {name: array.copy() for name, array in as_numpy(safetensors.torch.load_file(path)).items()}


def _direct(path: Path, flags: int, length: int, move: Callable[[int, list[Any], int], int]) -> None:
    """The disk's own rate: direct I/O on eight threads, with one buffer each and no other work."""
    descriptor, piece = os.open(path, flags | os.O_DIRECT), 4 << 20

    def work(first: int) -> None:
        buffer = np.ones(2 * piece, np.uint8)
        aligned = buffer[-buffer.ctypes.data % (2 << 20) :][:piece]
        for offset in range(first * piece, length, 8 * piece):
            move(descriptor, [aligned], offset)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    os.close(descriptor)


def _write_only(path: Path, state: State) -> None:
    _direct(path, os.O_WRONLY | os.O_CREAT, sum(tensor.nbytes for tensor in state.values()), os.pwritev)


def _read_only(path: Path) -> None:
    _direct(path, os.O_RDONLY, path.stat().st_size, os.preadv)


FORMATS: dict[str, Callable[[], Format]] = {
    OURS: lambda: Format(nestsave.save, nestsave.load),
    "nestsave mmap": lambda: Format(nestsave.save, lambda path: nestsave.load(path, mmap=True)),
    "nestsave zstd": lambda: Format(
        lambda path, state: nestsave.save(path, state, compression="zstd", threads=THREADS),
        lambda path: nestsave.load(path, threads=THREADS),
    ),
    "safetensors": lambda: Format(lambda path, state: safetensors.torch.save_file(state, path), _cloned),
    "safetensors pread": lambda: Format(
        lambda path, state: safetensors.torch.save_file(state, path),
        lambda path: safetensors.torch.load_file(path, backend="pread"),
    ),
    "safetensors.numpy": lambda: Format(
        lambda path, state: safetensors.numpy.save_file(state, path), safetensors.numpy.load_file
    ),
    "safetensors.numpy pread": lambda: Format(
        lambda path, state: safetensors.numpy.save_file(state, path),
        lambda path: safetensors.numpy.load_file(path, backend="pread"),
    ),
    "safetensors.numpy mmap": lambda: Format(lambda path, state: safetensors.numpy.save_file(state, path), _copied),
    "torch.save": lambda: Format(_save_torch, torch.load),
    "h5py": lambda: Format(_save_h5py, _load_h5py),
    "pickle": lambda: Format(_save_pickle, _load_pickle),
    "pickle + zstd": lambda: Format(_save_zstd, _load_zstd),
    "np.savez": lambda: Format(_save_npz, _load_npz),
    "msgpack": lambda: Format(
        lambda path, state: path.write_bytes(msgpack.packb(state)), lambda path: msgpack.unpackb(path.read_bytes())
    ),
    "Flax msgpack": _flax,
    "Orbax": _orbax,
    "torch DCP": _dcp,
    "ZipNN": _zipnn,
    "disk": lambda: Format(_write_only, _read_only),
}


def time_save(name: str, path: Path, state: State) -> float:
    """A durable save to a path where nothing is."""
    save = FORMATS[name]().save
    return timed(lambda: (save(path, state), name.startswith(OURS) or sync(path)))


if __name__ == "__main__":
    load = FORMATS[sys.argv[1]]().load
    print(timed(lambda: load(Path(sys.argv[2]))))
