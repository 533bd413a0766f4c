"""What fuzzing and its review found in the readers of other formats."""

import zipfile

import cbor2
import h5py
import pytest

import nestsave
from tools.fuzz import foreign


@pytest.fixture
def convert(tmp_path, imported):
    def encode_and_convert(target, value):
        (tmp_path / "in").write_bytes(target(tmp_path).encode(value))
        return imported(tmp_path / "in")

    return encode_and_convert


def npz_member(descr="<f4", shape=(), data=b"", method=zipfile.ZIP_STORED):
    return [[method, "w.npy", 1, {"descr": descr, "fortran_order": False, "shape": shape}, data]]


@pytest.mark.parametrize("shape", [(0, 2**62), (0, 2**63), (0,) + (1,) * 64])
def test_an_empty_tensor_of_an_impossible_shape_is_refused(convert, shape):
    entry = {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}
    for target, value in (
        (foreign.Safetensors, [{"w": entry}, b""]),
        (foreign.BurnPack, {"tensors": {"w": entry}}),
        (foreign.Npz, npz_member(shape=shape)),
    ):
        with pytest.raises(nestsave.CorruptFileError, match=r"in: cannot read w \(its shape"):
            convert(target, value)


@pytest.mark.parametrize("descr, shape", [("(2,)f4", (1,)), ("<f8", (True,))])
def test_an_npz_header_that_no_array_has_is_refused(convert, descr, shape):
    with pytest.raises(nestsave.CorruptFileError, match=r"in: cannot read w \(its "):
        convert(foreign.Npz, npz_member(descr, shape, bytes(8)))


@pytest.mark.parametrize("method", [zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_an_npz_member_whose_expansion_has_no_bound_is_not_opened(convert, method):
    with pytest.raises(nestsave.UnsupportedTypeError, match="savez_compressed"):
        convert(foreign.Npz, npz_member(data=bytes(4), method=method))


@pytest.mark.parametrize("places", [{"w": ["a.safetensors"]}, {"w": {}}, [[1, "a.safetensors"]]])
def test_an_index_of_shards_maps_only_names_to_names(convert, places):
    with pytest.raises(nestsave.CorruptFileError, match="index"):
        convert(foreign.SafetensorsIndex, {"weight_map": places})


def test_a_burnpack_cannot_repeat_a_shared_value(imported, tmp_path):
    value = []
    for _ in range(18):
        value = [value, value]
    header = cbor2.dumps({"tensors": {}, "scalars": {"a": value}}, value_sharing=True)
    (tmp_path / "in").write_bytes(b"NRUB\1\0" + len(header).to_bytes(4, "little") + header)
    with pytest.raises(nestsave.CorruptFileError, match="repeats"):
        imported(tmp_path / "in")


def test_a_jld2_file_has_one_allowance_for_all_that_it_repeats(imported, tmp_path):
    with h5py.File(source := tmp_path / "in", "w", libver=("v108", "v108"), userblock_size=512) as file:
        inner = file.create_group(None)
        for _ in range(7):  # the last has 4 ** 7 leaves, and any one repeat of it is allowed
            group = file.create_group(None)
            group.update(dict.fromkeys("abcd", inner))
            inner = group
        for name in "abcdefgh":
            file.create_group(name).update(dict.fromkeys("abcdefgh", inner))
    with open(source, "r+b") as file:
        file.write(b"HDF5-based Julia Data Format, version 0.2.0")
    with pytest.raises(nestsave.UnsupportedTypeError, match="too large to be repeated"):
        imported(source)
    assert imported(source, at="a/a/a/a/a/a/a/a") == {name: {} for name in "abcd"}
