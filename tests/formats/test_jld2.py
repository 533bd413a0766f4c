"""What no sample has, made by patching the samples."""

import bz2
import zlib
from pathlib import Path

import pytest
import zstandard

import nestsave
from nestsave.formats.jld2.container import Container, Data, Datatype
from nestsave.formats.streams import mapped

SAMPLES = Path(__file__).parent / "samples"


def patched(tmp_path, name, old, new):
    data = (SAMPLES / name).read_bytes()
    assert old in data
    (tmp_path / name).write_bytes(data.replace(old, new, 1))
    return tmp_path / name


def test_at_and_select_get_past_a_cycle(imported, tmp_path):
    container = Container(mapped(str(SAMPLES / "kinds.jld2")))
    links = container.object(container.root).links
    old, new = (b"top_int" + address.to_bytes(8, "little") for address in (links["top_int"], container.root))
    source = patched(tmp_path, "kinds.jld2", old, new)
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"top_int \(it refers to a value that contains it"):
        imported(source)
    assert imported(source, at="group/epoch") == 7
    assert imported(source, select="!top_int")["top_symbol"] == "train"


def test_an_unknown_filter_or_version_is_named(imported, tmp_path):
    zstd, lz4 = (code.to_bytes(2, "little") for code in (32015, 32004))
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"layers/0/weight \(it uses the HDF5 filter 32004"):
        imported(patched(tmp_path, "shuffle_zstd.jld2", zstd, lz4))
    with pytest.raises(nestsave.UnsupportedTypeError, match=r"JLD2 format 0\.3"):
        imported(patched(tmp_path, "lux.jld2", b"version 0.2", b"version 0.3"))


@pytest.mark.parametrize("code, compress", [(1, zlib.compress), (307, bz2.compress), (32015, zstandard.compress)])
def test_each_codec_gives_exactly_the_declared_bytes(code, compress):
    def decoded(data):
        return bytes(Data(Datatype(0, 2), (3,), memoryview(compress(data)), (code,)).decoded())

    assert decoded(b"abcdef") == b"abcdef"
    for wrong in (b"abcde", bytes(1 << 20)):
        with pytest.raises(ValueError):
            decoded(wrong)


def test_structs_and_tuples_keep_their_types(imported):
    kinds = imported(SAMPLES / "kinds.jld2", at="kinds")
    assert kinds.plain_struct._fields == ("weight", "bias", "act")
    assert [type(kinds[name]) for name in ("long_tuple", "long_array_tuple", "list_any")] == [tuple, tuple, list]
    assert kinds.dict_int == {10: 1.5, 20: 2.5}
    assert kinds.tied.encoder is kinds.tied.decoder is not kinds.tied.copy
