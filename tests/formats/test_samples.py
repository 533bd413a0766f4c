"""Files that the real Julia, Burn, Nx and PyTorch wrote, against the values that those programs give."""

import json
from pathlib import Path

import numpy as np
import pytest
from support import ROOT

import nestsave
from nestsave.measuring.diffing import diff
from nestsave.opening import opened
from nestsave.progress import Meter
from nestsave.store import identify
from nestsave.store.reader import Reader

GENERATED = Path(__file__).parent / "samples"
PUBLIC = ROOT.parent / "shared/foreign/public"
ABSENT = pytest.param(None, marks=pytest.mark.skip(reason="the public samples are not here"))


def samples(directory):
    found = sorted(directory.glob("*.expected.json"))
    return [pytest.param(each.with_suffix("").with_suffix(""), id=each.name[:-14]) for each in found] or [ABSENT]


def follow(tree, path):
    for step in path.split("/"):
        if isinstance(tree, dict):
            tree = {str(key): value for key, value in tree.items()}[step]
        else:
            tree = tree[step if hasattr(tree, "_fields") else int(step)]
    return tree


def as_json(value):
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, complex):
        return [value.real, value.imag]
    if hasattr(value, "_fields"):
        return value._asdict()
    return list(value) if isinstance(value, tuple) else value


@pytest.mark.parametrize("sample", samples(GENERATED) + samples(PUBLIC))
def test_converts_to_the_expected_values(sample, path):
    nestsave.convert(sample, path, nest=True, durable=False)
    nestsave.verify(path)
    tree, entries = nestsave.load(path, to="numpy"), json.loads(Path(f"{sample}.expected.json").read_text())
    with nestsave.open(path) as file:
        assert sorted(file.paths()) == sorted(entry["path"] for entry in entries if "dtype" in entry)
        metadata = file.metadata
    for entry in entries:
        value = follow(tree, entry["path"])
        if "dtype" not in entry:
            assert (as_json(value), type(as_json(value))) == (entry["value"], type(entry["value"])), entry
            continue
        assert (value.dtype.name, list(value.shape)) == (entry["dtype"], entry["shape"]), entry
        wide = value.astype(complex if value.dtype.kind == "c" else float)
        assert as_json(wide.sum()) == pytest.approx(entry["sum"], rel=1e-9), entry
        for name, row in (("first", 0), ("second", 1)):
            if entry[name] is not None:
                assert as_json(value[(row, *[0] * value.ndim)[: value.ndim]]) == entry[name], entry
        if "same_as" in entry:
            assert value is follow(tree, entry["same_as"])
        for name in {"names", "vectorized_axes"} & entry.keys():
            assert metadata[name.replace("names", "axis_names")][entry["path"]] == entry[name]
    with opened(sample) as before, opened(path) as after:
        assert not diff(before, before.part(True, None, None), after, after.tree, Meter()).state


@pytest.mark.parametrize("sample", samples(GENERATED) + samples(PUBLIC))
def test_a_truncated_file_is_refused_and_leaves_nothing(sample, tmp_path):
    data, cut = sample.read_bytes(), tmp_path / "cut"
    for length in (5, 20, 100, 600, len(data) // 2, len(data) - 1):
        cut.write_bytes(data[:length])
        with pytest.raises(nestsave.CorruptFileError, match=r"cut: " + ".*truncated" * (length >= 100)):
            nestsave.convert(cut, tmp_path / "out.nest")
        assert list(tmp_path.iterdir()) == [cut]


@pytest.mark.parametrize("name", ["kinds.jld2", "lux.jld2", "deflate.jld2", "shuffle_zstd.jld2", "kinds.nx"])
def test_damage_gives_no_other_kind_of_error(name, tmp_path, path):
    data, refused = (GENERATED / name).read_bytes(), 0
    for at in np.random.default_rng(0).integers(0, len(data), 60).tolist():
        (tmp_path / name).write_bytes(data[:at] + bytes([data[at] ^ 0x41]) + data[at + 1 :])
        try:
            nestsave.convert(tmp_path / name, path, durable=False)
        except nestsave.NestsaveError as error:
            assert name in str(error)
            refused += 1
    assert refused


def test_resnet_152_has_a_small_schema(path):
    assert nestsave.convert(GENERATED / "resnet152.jld2", path).totals.tensors == 777
    with Reader(path) as reader:
        assert len(reader.schema) < 2000
    conv, norm = nestsave.load(path, at="model_state/layers/layers/0/layers/0/layers")[:2]
    assert conv._fields == ("σ", "weight", "bias", "stride", "pad", "dilation", "groups")
    assert (type(norm["ϵ"]), norm.active, conv.σ, conv.bias) == (np.float32, None, (), False)


@pytest.mark.parametrize(
    "name, at",
    [("resnet18_v04", "model_state"), ("resnet18_untyped", "data"), ("resnet18_untyped_v04", "data")],
)
def test_every_spelling_of_a_tree_gives_the_same_file(name, at, tmp_path, path):
    nestsave.convert(GENERATED / "resnet18.jld2", path, at="model_state")
    nestsave.convert(GENERATED / f"{name}.jld2", tmp_path / "other.nest", at=at)
    assert path.read_bytes() == (tmp_path / "other.nest").read_bytes()


def test_julia_arrays_keep_their_indices(path):
    for name in ("deflate.jld2", "shuffle_zstd.jld2"):
        nestsave.convert(GENERATED / name, path, chunk_bytes=100)
        weight = nestsave.load(path, at="model_state/layers/2/weight")
        assert (weight.ravel("F") == 3 + np.arange(1, weight.size + 1) / 1024).all()


def test_load_names_the_command_to_run():
    with pytest.raises(nestsave.CorruptFileError, match=r"lux\.jld2: this is a JLD2 file.*run `nestsave convert "):
        nestsave.load(GENERATED / "lux.jld2")
    head = (GENERATED / "lux.jld2").read_bytes()
    assert "`nestsave convert 'my lux.jld2' 'my lux.nest'`" in identify.explain(head, "my lux.jld2")
