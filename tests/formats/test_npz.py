import ml_dtypes
import numpy as np
import pytest
from support import assert_same, flip, weights

import nestsave


def arrays():
    return {
        "a.big": weights(1500, 1001),
        "a.fortran": np.asfortranarray(weights(700, 3, 201)),
        "scalar": np.array(2.0),
        "empty": np.ones((0, 2)),
        "text": np.array(["ab", "c"]),
        "swapped": np.arange(3, dtype=">i2"),
        "table": np.ones(2, [("x", "i1"), ("y", "f8", 2)]),
        "days": np.array(["2020-01-01"], "M8[D]"),
    }


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_arrays_go_in_and_out(save, compression, imported, tmp_path, path):
    save(tmp_path / "in.npz", **arrays())
    assert_same(imported(tmp_path / "in.npz", compression=compression, chunk_bytes=300_000), arrays())
    nestsave.convert(path, tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), arrays())


def test_pickled_members_are_never_loaded(imported, tmp_path):
    np.savez(tmp_path / "in.npz", w=weights(2), config=np.array({"a": 1}))
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"config \(it is a pickled.*select=\['!config'\]"):
        imported(tmp_path / "in.npz")
    assert list(imported(tmp_path / "in.npz", select="!config")) == ["w"]


def test_damage_is_caught_by_the_archives_checksum(imported, tmp_path):
    np.savez(tmp_path / "in.npz", first=weights(1 << 19), second=weights(2))
    flip(tmp_path / "in.npz", 100_000)
    with pytest.raises(nestsave.CorruptFileError, match=r"in\.npz: damaged data in first \(Bad CRC"):
        imported(tmp_path / "in.npz")
    assert [each.name for each in tmp_path.iterdir()] == ["in.npz"]
    assert list(imported(tmp_path / "in.npz", select="second")) == ["second"]


def test_export_holds_numbers_and_text_and_refuses_the_rest(exported):
    assert_same(dict(np.load(exported({"a": [1, "x"]}, "out.npz"))), {"a.0": np.array(1), "a.1": np.array("x")})
    with pytest.raises(nestsave.UnsupportedTypeError) as caught:
        exported({"a": None, "b": np.ones(1, ml_dtypes.bfloat16), "c": 2**70, "d": "x\0", "e": 1}, "out.npz")
    assert caught.value.paths == ["a", "b", "c", "d"]
