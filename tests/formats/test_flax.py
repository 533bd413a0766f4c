import ml_dtypes
import msgpack
import numpy as np
import pytest
from flax import serialization
from support import assert_same, weights

import nestsave


def test_reads_what_flax_restores(imported, tmp_path, monkeypatch):
    monkeypatch.setattr(serialization, "MAX_CHUNK_SIZE", 700_001)
    layers = {f"Dense_{n}": {"kernel": weights(n, 3), "half": weights(2, dtype=ml_dtypes.bfloat16)} for n in range(20)}
    state = {"metadata": {"step": np.int32(4), "z": 1j, "raw": b"ab"}, "opt": (None, 0.5, "adam"), "params": layers}
    for root in (state, layers | {"chunked": weights(900, 700), "zero": np.array(1, "u1")}, weights(40)):
        (tmp_path / "checkpoint_1").write_bytes(data := serialization.to_bytes(root))
        assert_same(imported(tmp_path / "checkpoint_1"), serialization.msgpack_restore(data))


def test_bad_input(imported, tmp_path):
    data = msgpack.packb({"odd": msgpack.ExtType(9, b"abc"), "list": [b"x", [1, b"y"]], "last": bytes(300)})
    (source := tmp_path / "in").write_bytes(data)
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"odd \(it has the MessagePack extension type 9"):
        imported(source)
    assert imported(source, at="list") == [b"x", [1, b"y"]]
    for length in range(2, 40):
        source.write_bytes(data[:length])
        with pytest.raises(nestsave.CorruptFileError, match="truncated"):
            imported(source)


def test_depth_is_no_limit(imported, tmp_path):
    (tmp_path / "in").write_bytes(b"\x81\xa1a" * 5000 + b"\x07")
    assert imported(tmp_path / "in", at="/".join("a" * 4999)) == {"a": 7}
