import argparse
import dataclasses
import datetime
import os

import numpy as np
import pytest
import torch
from support import assert_same, weights

import nestsave


def training_state():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 3))
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(4, 3)).sum().backward()
    optimizer.step()
    extras = [torch.randn(5, 4).bfloat16().T[1:], torch.nn.Parameter(torch.ones(2)), torch.Size([1]), b"x", {1}, 2j]
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": 3, "extras": extras}


def is_tied(state):
    return state["model"]["0.weight"].data_ptr() == state["model"]["2.weight"].data_ptr()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_training_checkpoint_goes_in_and_out_with_its_ties(is_zip, imported, tmp_path, path):
    state = training_state()
    torch.save(state, tmp_path / "in.safetensors", _use_new_zipfile_serialization=is_zip)
    os.link(tmp_path / "in.safetensors", tmp_path / "in.ckpt")
    for name in ("in.safetensors", "in.ckpt"):
        assert_same(loaded := imported(tmp_path / name), state)
        assert is_tied(loaded)
    nestsave.convert(path, tmp_path / "out.pth")
    assert_same(back := torch.load(tmp_path / "out.pth", weights_only=True), state)
    assert is_tied(back)
    assert back["model"]._metadata == state["model"]._metadata


class Hostile:
    def __init__(self, function, target):
        self.call = function, (str(target),)

    def __reduce__(self):
        return self.call


@pytest.mark.parametrize("is_zip", [True, False])
@pytest.mark.parametrize("function", [os.mkdir, os.makedirs, exec])
def test_no_code_runs(function, is_zip, imported, tmp_path):
    marker = tmp_path / "marker"
    argument = f"open({str(marker)!r}, 'w')" if function is exec else marker
    torch.save({"x": Hostile(function, argument)}, tmp_path / "in.pt", _use_new_zipfile_serialization=is_zip)
    with pytest.raises(nestsave.UnsupportedTypeError, match=rf"in\.pt: .*{function.__name__}"):
        imported(tmp_path / "in.pt")
    assert [each.name for each in tmp_path.iterdir()] == ["in.pt"]


def test_at_and_select_get_past_pickled_objects(imported, tmp_path):
    state = {"w": torch.ones(2), "args": argparse.Namespace(lr=1), "best": np.float64(1), "rng": weights(3)}
    torch.save(state, tmp_path / "in.pt")
    allowed = set(torch.serialization.get_safe_globals())
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"args \(it is a pickled argparse\.Namespace.*best.*rng"):
        imported(tmp_path / "in.pt")
    assert_same(imported(tmp_path / "in.pt", at="w"), state["w"])
    assert set(torch.serialization.get_safe_globals()) == allowed


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    scale: np.float32


def test_export_uses_only_what_weights_only_accepts(exported):
    w, sparse = weights(2, 3), torch.eye(2).to_sparse()
    state = {"layer": Layer(w, np.float32(0.5)), "r": nestsave.record("R", "σ")(()), "s": sparse, "text": "x" * 2**20}
    with pytest.warns(UserWarning, match="metadata, which is left out: step"):
        back = torch.load(exported(state, "out.pt", {"step": 1}), weights_only=True)
    assert torch.equal(back.pop("s").to_dense(), torch.eye(2))
    assert_same(back, {"layer": {"weight": torch.tensor(w), "scale": 0.5}, "r": {"σ": ()}, "text": state["text"]})
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"s \(a sparse tensor"):
        exported({"s": sparse}, "out.h5")
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"day \(date\), names \(a tensor of <U1\)"):
        exported({"day": datetime.date(2020, 1, 1), "names": np.array(["a"]), "w": w}, "out.pt")


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_explained(imported, tmp_path):
    torch.jit.trace(torch.nn.Linear(1, 1), torch.ones(1)).save(str(tmp_path / "in.pt"))
    with pytest.raises(nestsave.UnsupportedTypeError, match="TorchScript"):
        imported(tmp_path / "in.pt")
