import h5py
import hdf5plugin
import ml_dtypes
import numpy as np
import pytest
from support import assert_same, flip, weights

import nestsave


def test_keras_style_weights(imported, tmp_path, path):
    big = weights(5, 300, 401)
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.attrs.update(backend="tensorflow", layer_names=np.array([b"dense"]))
        file["dense/kernel:0"], file["dense/tie"] = big, h5py.SoftLink("kernel:0")
        file["dense"].attrs["weight_names"] = ["kernel:0"]
        file.create_dataset("gzip", data=big, chunks=(2, 70, 50), compression="gzip")
        file.create_dataset("rows", data=big, chunks=(1, 70, 401), **hdf5plugin.Zstd())
        file.update(hard=file["gzip"], name="é", names=["a", "b"], none=h5py.Empty("f4"), step=np.int64(3))
        file.update(swapped=np.arange(3, dtype=">i2"), table=np.ones(2, "i1,f8"), yes=np.array([True]))
        file.create_group("vars")
    expected = {"dense": {"kernel:0": big, "tie": big}, "gzip": big, "hard": big, "name": "é", "names": ["a", "b"]}
    expected |= {"none": None, "rows": big, "step": np.array(3), "swapped": np.arange(3, dtype="i2")}
    assert_same(
        tree := imported(tmp_path / "in.h5"),
        expected | {"table": np.ones(2, "i1,f8"), "vars": {}, "yes": np.array([True])},
    )
    assert tree["gzip"] is tree["hard"]
    with nestsave.open(path) as file:
        attributes = {"dense": {"weight_names": ["kernel:0"]}}
        assert file.metadata == {"backend": "tensorflow", "layer_names": ["dense"], "attributes": attributes}


def test_no_other_file_is_followed(imported, tmp_path):
    with h5py.File(tmp_path / "secret.h5", "w") as file:
        file["x"] = np.ones(2)
    (tmp_path / "raw").write_bytes(bytes(16))
    with h5py.File(tmp_path / "in.h5", "w") as file:
        file.update(w=np.ones(2), link=h5py.ExternalLink("secret.h5", "/"), through=h5py.SoftLink("/link/x"))
        file.update(loop=h5py.SoftLink("/loop"), cycle=file["/"])
        file.create_dataset("raw", (2,), "f8", external=[(str(tmp_path / "raw"), 0, 16)])
        layout = h5py.VirtualLayout((2,), "f8")
        layout[:] = h5py.VirtualSource(tmp_path / "secret.h5", "x", (2,))
        file.create_virtual_dataset("virtual", layout)
        file.create_dataset("huge", (2**50,), "f4", chunks=(10,))
    reasons = {"link": "external link", "through": "external link", "raw": "other files", "virtual": "other files"}
    for name, reason in (reasons | {"loop": "nowhere", "cycle": "contains it", "huge": "almost none"}).items():
        with pytest.raises(nestsave.NestsaveError, match=rf"in\.h5: cannot read {name} .*{reason}"):
            imported(tmp_path / "in.h5", select=name)
    assert_same(imported(tmp_path / "in.h5", at="w"), np.ones(2))


def test_export_names_every_tensor_and_comes_back(exported, imported):
    state = {"z": weights(600, 501), "pooled": {str(n): weights(3, seed=n) for n in range(300)}}
    state |= {
        "tie": state["z"],
        "half": weights(4, dtype=ml_dtypes.bfloat16),
        "σ": {"empty": np.ones((0, 2)), "no": {}},
    }
    state |= {"step": 3, "done": True, "lr": 0.1, "name": "é", "none": None, "scalar": np.array(1j)}
    out = exported(state, "out.h5", {"epoch": 2, "tags": ["a", "b"]})
    with h5py.File(out) as file:
        assert_same([file["pooled"][name][:] for name in state["pooled"]], list(state["pooled"].values()))
        assert (file["tie"], file.attrs["epoch"], file["step"][()]) == (file["z"], 2, 3)
        assert (file["half"][:] == state["half"].astype("f4")).all()
    assert_same(imported(out), state)


def test_export_refuses_what_hdf5_lacks(exported):
    state = {"f8": np.ones(1, ml_dtypes.float8_e5m2), "": 1, "big": 2**70, "a": 1, "a/b": 2, 0: 1, "0": 1, "set": {1}}
    with pytest.raises(nestsave.UnsupportedTypeError) as caught:
        exported(state, "out.h5")
    assert caught.value.paths == ["f8", "", "big", "a", "0", "0", "set"]


def test_truncated_files_and_damaged_chunks(imported, tmp_path):
    with h5py.File(source := tmp_path / "in.h5", "w") as file:
        offset = file.create_dataset("w", data=weights(5000), compression="gzip").id.get_chunk_info(0).byte_offset
    flip(source, offset + 100)
    with pytest.raises(nestsave.CorruptFileError, match=r"in\.h5: damaged data in w "):
        imported(source)
    source.write_bytes(source.read_bytes()[:-10])
    with pytest.raises(nestsave.CorruptFileError, match=r"in\.h5: .*truncated"):
        imported(source)
