import json
import sys

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same, weights

import nestsave

DTYPES = "bool uint8 int8 int16 uint16 int32 uint32 int64 uint64 float16 bfloat16 float32 float64 complex64"
DTYPES += " float8_e4m3fn float8_e5m2 float8_e8m0fnu"


def tensors():
    state = {f"types.{name}": torch.arange(1, 7).reshape(2, 3).to(getattr(torch, name)) for name in DTYPES.split()}
    return state | {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3), "big.σ": torch.randn(700, 1001)}


def by_name(state):
    return dict(sorted(state.items()))


def test_every_dtype_and_the_metadata_go_in_and_out(imported, tmp_path, path):
    state, metadata = tensors(), {"format": "pt", "note": "é"}
    save_file(state, tmp_path / "misnamed.bin", metadata)
    assert_same(by_name(imported(tmp_path / "misnamed.bin")), by_name(state))
    assert_same(imported(tmp_path / "misnamed.bin", nest=True)["big"], {"σ": state["big.σ"]})
    nestsave.convert(path, tmp_path / "out.safetensors", metadata={"step": np.int32(3), "tags": ["a"]})
    assert_same(by_name(load_file(tmp_path / "out.safetensors")), by_name(state))
    with safe_open(tmp_path / "out.safetensors", "pt") as file:
        assert file.metadata() == metadata | {"step": "3", "tags": '["a"]'}


def test_export_joins_names_and_fixes_the_layout(exported):
    w = weights(3, 4)
    with pytest.warns(UserWarning, match="stored as copies: tie"):
        out = exported({"a": [w, {"t": w.T, "be": w.astype(">f4")}], "tie": w}, "out.safetensors")
    found = {name: tensor.numpy() for name, tensor in load_file(out).items()}
    assert_same(by_name(found), {"a.0": w, "a.1.be": w, "a.1.t": w.T, "tie": w})


def test_export_lists_what_it_cannot_hold_and_its_hint_works(exported, tmp_path):
    state = {"name": "x", "layers": [{"w": weights(2), "act": None} for _ in range(2)], "opt": {"lr": 1, "state": {}}}
    state["c"] = np.ones(1, complex)
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"out\.safetensors: .*name \(str\).*complex128") as caught:
        exported(state, "out.safetensors")
    assert caught.value.paths == ["name", "layers/0/act", "layers/1/act", "opt/lr", "opt/state", "c"]
    assert [each.name for each in tmp_path.iterdir()] == ["original.nest"]
    hint = ["!name", "!**/act", "!opt", "!c"]
    assert f"select={hint}" in str(caught.value)
    assert list(load_file(exported(state, "out.safetensors", select=hint))) == ["layers.0.w", "layers.1.w"]


def test_names_come_in_natural_order(imported, tmp_path):
    save_file({"h.10.w": torch.ones(1).double(), "h.2.w": torch.ones(1), "a": torch.ones(1).half()}, tmp_path / "in")
    assert list(imported(tmp_path / "in")) == ["a", "h.2.w", "h.10.w"]


def test_names_that_would_merge_are_refused(exported):
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"a/b \(another path also becomes a\.b"):
        exported({"a.b": weights(1), "a": {"b": weights(1)}}, "out.safetensors")


def test_a_hugging_face_folder_goes_in_and_out(imported, tmp_path, path):
    from transformers import GPT2Config, GPT2Model

    model = GPT2Model(GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=50, n_positions=8))
    model.save_pretrained(tmp_path / "hub", max_shard_size="10KB")
    assert len(list((tmp_path / "hub").glob("*.safetensors"))) > 2
    expected = by_name(model.state_dict())
    assert_same(by_name(imported(tmp_path / "hub")), expected)
    assert_same(by_name(imported(tmp_path / "hub/model.safetensors.index.json")), expected)
    model.config.save_pretrained(tmp_path / "back")
    nestsave.convert(path, tmp_path / "back/model.safetensors.index.json", shard_bytes=10_000)
    assert len(list((tmp_path / "back").glob("*.safetensors"))) > 2
    assert_same(by_name(GPT2Model.from_pretrained(tmp_path / "back").state_dict()), expected)


def test_a_missing_shard_can_be_left_out_and_a_stray_one_is_refused(imported, tmp_path):
    save_file({"a": torch.ones(2)}, tmp_path / "one.safetensors")
    assert list(imported(tmp_path)) == ["a"]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}))
    with pytest.raises(nestsave.CorruptFileError, match=r"b \(in its shard two\.safetensors, the file is missing"):
        imported(tmp_path)
    assert list(imported(tmp_path, select="a")) == ["a"]
    index.write_text(json.dumps({"weight_map": {"a": "../one.safetensors"}}))
    with pytest.raises(nestsave.CorruptFileError, match="not a plain name"):
        imported(tmp_path)


def test_bad_files_name_the_tensor(imported, tmp_path):
    source = tmp_path / "in.safetensors"
    packed = torch.zeros(4, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    save_file({"a": torch.ones(4), "packed": packed, "z": torch.ones(4, dtype=torch.bool)}, source)
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"packed \(its element type F4"):
        imported(source)
    assert imported(source, select="!packed")["z"].all()
    data = source.read_bytes()
    source.write_bytes(data[:-1])
    with pytest.raises(nestsave.CorruptFileError, match=r"in\.safetensors: .*truncated.* lacks z; copy"):
        imported(source)
    source.write_bytes(data.replace(b"F32", b"Q99"))
    with pytest.raises(nestsave.UnsupportedTypeError, match="a has the unknown element type Q99"):
        imported(source)


def test_a_missing_extra_is_named(imported, tmp_path, monkeypatch):
    save_file({}, tmp_path / "in")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ModuleNotFoundError, match=r"in: .*pip install 'nestsave\[convert\]'"):
        imported(tmp_path / "in")
