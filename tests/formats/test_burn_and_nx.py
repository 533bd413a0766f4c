"""The variants that no sample has, written from the descriptions of these formats."""

import struct

import cbor2
import erlang
import msgpack
import numpy as np
import pytest
from erlang import OtpErlangAtom as Atom
from erlang import OtpErlangBinary as Binary
from support import assert_same, weights

import nestsave

W = weights(2, 3)


def mpk(tmp_path, item, float_type="f32"):
    record = {"metadata": {"float": float_type, "int": "i32", "version": "0"}, "item": item, "_b": []}
    (tmp_path / "in").write_bytes(msgpack.packb(record))
    return tmp_path / "in"


def parameter(**data):
    return {"id": "x", "param": data}


def test_mpk_keeps_variants_and_gets_past_quantized_tensors(imported, tmp_path):
    weight = parameter(bytes=W.tobytes(), shape=[2, 3], dtype="F32")
    item = {"conv": {"DwsConv": {"weight": weight, "stride": None}}}
    item["mask"] = [parameter(bytes=b"\1\0", shape=[2], dtype={"Bool": "Native"})]
    item["q"] = parameter(bytes=b"\1", shape=[1], dtype={"QFloat": {}})
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"q \(its element type {'QFloat"):
        imported(mpk(tmp_path, item))
    expected = {"conv": {"DwsConv": {"weight": W, "stride": None}}, "mask": [np.array([True, False])]}
    assert_same(imported(mpk(tmp_path, item), select="!q"), expected)


def test_mpk_of_listed_numbers(imported, tmp_path):
    item = {"w": parameter(value=W.ravel().tolist(), shape=[2, 3]), "n": parameter(value=[-1], shape=[1])}
    assert_same(imported(mpk(tmp_path, item)), {"w": W, "n": np.array([-1], "i4")})
    half = W.astype("f2")
    item = parameter(value=half.view("u2").ravel().tolist(), shape=[2, 3])
    assert_same(imported(mpk(tmp_path, item, "half::binary16::f16")), half)


def test_bpk_with_scalars_another_version_and_a_missing_end(imported, tmp_path, path):
    tensors = {
        name: {"dtype": "F32", "shape": [3], "data_offsets": [at, at + 12]} for name, at in (("a", 0), ("b", 12))
    }
    header = cbor2.dumps({"tensors": tensors, "scalars": {"step": 3}, "metadata": {"by": "me"}})
    data = (struct.pack("<4sHI", b"NRUB", 1, len(header)) + header).ljust(256, b"\0") + W.tobytes()
    (source := tmp_path / "in").write_bytes(data)
    assert_same(imported(source), {"a": W[0], "b": W[1], "step": 3})
    with nestsave.open(path) as file:
        assert file.metadata == {"by": "me"}
    source.write_bytes(data[:-1])
    with pytest.raises(nestsave.CorruptFileError, match=r"b \(the file is truncated"):
        imported(source)
    assert_same(imported(source, at="a"), W[0])
    source.write_bytes(b"NRUB\2" + data[5:])
    with pytest.raises(nestsave.UnsupportedTypeError, match="version 2"):
        imported(source)


def test_nx_big_endian_old_and_future(imported, tmp_path):
    def container(tensor):
        return Atom("Elixir.Nx.Container.Map"), [(Binary(b"w"), tensor)], Atom("ok")

    form = (2, 3), (Atom("f"), 32), [Atom("nil")] * 2
    term = erlang.term_to_binary(container((Atom("t"), *form, [], 0, 24)))
    data = struct.pack(">2sBBQ", b"nx", 1, 1, len(term)) + term + W.astype(">f4").tobytes()
    old = erlang.term_to_binary((1, Atom("little"), container((Atom("tensor"), *form, Binary(W.tobytes())))))
    for contents in (data, old):
        (tmp_path / "in").write_bytes(contents)
        assert_same(imported(tmp_path / "in"), {"w": W})
    (tmp_path / "in").write_bytes(b"nx\2" + data[3:])
    with pytest.raises(nestsave.UnsupportedTypeError, match="version 2"):
        imported(tmp_path / "in")
