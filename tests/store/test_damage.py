import os
import pickle

import h5py
import numpy as np
import pytest
from support import blocks, flip, forge

import nestsave


def test_verify_false_skips_only_the_checksums_of_blocks(path):
    nestsave.save(path, np.zeros(4, np.uint8))
    flip(path, blocks(path)[0].offset)
    assert nestsave.load(path, verify=False).tolist() == [16, 0, 0, 0]


def write_torch(path):
    import torch

    torch.save({}, path)


def write_safetensors(path):
    from safetensors.numpy import save_file

    save_file({"a": np.ones(1)}, path)


def write_npz(path):
    with open(path, "wb") as file:
        np.savez(file, a=np.ones(1))


@pytest.mark.parametrize(
    "contents, message",
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML"),
        (pickle.dumps({}), "pickle"),
        (b"hello", "not a nestsave file"),
        (write_torch, "PyTorch"),
        (write_safetensors, "safetensors.*nestsave convert /.*state.nest"),
        (write_npz, "npz"),
        (lambda path: h5py.File(path, "w").close(), "HDF5"),
    ],
)
def test_other_files_are_told_apart(path, contents, message):
    contents(path) if callable(contents) else path.write_bytes(contents)
    with pytest.raises(nestsave.CorruptFileError, match=rf"state\.nest: .*{message}"):
        nestsave.load(path)


def test_system_errors_carry_the_users_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("folder")
    os.mkfifo("pipe")
    for name, error in (("no/such.nest", FileNotFoundError), ("folder", IsADirectoryError), ("pipe", OSError)):
        for action in (nestsave.load, lambda path: nestsave.save(path, 1)):
            with pytest.raises(error) as caught:
                action(name)
            assert caught.value.filename == name


@pytest.mark.parametrize("name, advice", [("model.safetensors", "nestsave convert"), ("step-00000001.nest", "History")])
def test_a_directory_says_how_to_read_what_it_holds(tmp_path, name, advice):
    (tmp_path / name).touch()
    with pytest.raises(IsADirectoryError, match=advice):
        nestsave.load(tmp_path)


def column(table, name, dtype, values):
    return lambda index: index[table].update({name: np.array(values, dtype).tobytes()})


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda index: index["forms"][0].__setitem__(1, [2**40]), "larger than its blocks"),
        (lambda index: index["forms"][0].__setitem__(1, [2**62, 2**62]), "impossibly large"),
        (lambda index: index["forms"][0].__setitem__(1, [-1]), "counts"),
        (lambda index: index["forms"][0].__setitem__(1, [1] * 65), "dimensions"),
        (lambda index: index["forms"][0].__setitem__(0, "|O8"), "unknown dtype"),
        (lambda index: index["features"].append("holograms"), "holograms"),
        (lambda index: index["files"].append(["../secret", 1000, b""]), "not a plain name"),
        (lambda index: index["files"].append(["/etc/passwd", 1000, b""]), "not a plain name"),
        (lambda index: index["files"].append(["\ud800", 1000, b""]), "not a plain name"),
        (lambda index: index.pop("blocks"), "invalid"),
        (column("tensors", "start", "<u8", [0, 4]), "overlap"),
        (column("tensors", "form", "<u4", [0, 9]), "not listed"),
        (column("blocks", "offset", "<u8", [2**63, 2**40]), "outside"),
        (column("blocks", "offset", "<u8", [1024, 1025]), "overlap"),
        (column("blocks", "padded", "<u4", [2**30, 2**30]), "expansion"),
        (column("blocks", "codec", "u1", [7, 7]), "codec"),
        (column("blocks", "file", "<u4", [0, 1]), "not listed"),
    ],
)
def test_invalid_index_is_refused_on_opening(path, change, message):
    nestsave.save(path, [np.zeros(1000), np.zeros(1000)], compression="zstd")
    forge(path, index=change)
    with pytest.raises(nestsave.NestsaveError, match=message):
        nestsave.open(path)
