import gc
import mmap
import sys
import weakref
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import assert_same, blocks, weights

import nestsave

DTYPES = [
    *[
        "?",
        "i1",
        "i2",
        "i4",
        "i8",
        "u1",
        "u2",
        "u4",
        "u8",
        "f2",
        "f4",
        "f8",
        "g",
        "c8",
        "c16",
        "G",
        ">f4",
        ">i2",
        "S3",
        "U2",
        "V5",
        "M8[ns]",
        "m8[3D]",
    ],
    *(getattr(ml_dtypes, name) for name in ("bfloat16", "float8_e4m3fn", "float8_e5m2", "int4", "uint4")),
    [("a", "u1"), ("b", ">f8", (2,)), ("c", [("d", ml_dtypes.bfloat16)])],
    [(("title", "a"), "i4")],
]


def noise(shape, dtype):
    dtype = np.dtype(dtype)
    data = np.random.default_rng(0).integers(0, 2 if dtype.kind in "bU" else 256, np.prod(shape) * dtype.itemsize)
    return np.ndarray(shape, dtype, data.astype(np.uint8))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_dtype_keeps_every_bit_named_pooled_and_chunked(again, compression, dtype):
    state = {"one": noise((37, 61), dtype), "empty": np.empty((2, 0), dtype), "scalar": noise((1,), dtype).reshape(())}
    assert_same(again(state, compression=compression, chunk_bytes=1000), state)
    state["many"] = [noise((1 + n % 3,), dtype) for n in range(300)]
    assert_same(again(state, compression=compression, chunk_bytes=1000), state)


@pytest.mark.parametrize(
    "view",
    [
        *(np.asfortranarray, np.transpose, lambda a: a[::2, 1::3], lambda a: a[::-1, :, ::-1]),
        *(lambda a: np.broadcast_to(a[0], (3, 11, 13)), lambda a: a[..., 0]),
        lambda a: np.frombuffer(b"x" + a.tobytes(), a.dtype, offset=1),
        lambda a: a.reshape((1,) * 40 + (-1,)),
    ],
)
@pytest.mark.parametrize("copies", [1, 300])
def test_any_layout_gives_its_values(again, compression, view, copies):
    state = [view(weights(7, 11, 13, seed=seed)) for seed in range(copies)]
    loaded = again(state, compression=compression, chunk_bytes=100 if copies == 1 else None)
    assert_same(loaded, state)
    assert all(array.flags.writeable and array.flags.c_contiguous and array.flags.aligned for array in loaded)


def test_a_view_stores_only_itself(again, path):
    again(weights(1000, 1000)[5, 10:20])
    assert [block.length for block in blocks(path)] == [40]


def test_the_same_view_of_the_same_memory_is_tied(again, path):
    a = weights(4, 4)
    loaded = again([a, a, a[...], a[1], a[1], a.T, a.copy(), a.view(np.int32)])
    assert loaded[0] is loaded[1] is loaded[2]
    assert loaded[3] is loaded[4]
    assert len(blocks(path)) == 5
    assert_same(loaded[5:], [a.T, a, a.view(np.int32)])


def test_arrays_of_objects_go_element_by_element(again):
    objects = np.array([[None, [1, 2]], ["a", np.ones(2)]], object)
    state = [objects, np.array(["a", "bc"], np.dtypes.StringDType()), np.empty((0, 2), object)]
    assert_same(again(state), state)


@pytest.mark.parametrize("mask", [np.ma.nomask, [0, 1, 0]])
def test_masked_array(again, mask):
    array = np.ma.array([1.0, 2.0, 3.0], mask=mask, fill_value=-1, hard_mask=True)
    loaded = again(array)
    assert_same((loaded.data, loaded.mask, loaded.fill_value), (array.data, array.mask, array.fill_value))
    assert loaded.hardmask


def test_known_subclasses(again, tmp_path):
    mapped = np.memmap(tmp_path / "raw", np.int32, "w+", shape=3)
    records = np.rec.array([(1, 2.0)], "i4,f8")
    assert_same(again([mapped, records]), [np.zeros(3, np.int32), records])


@pytest.mark.parametrize("array", [np.zeros(2, "i4,O"), np.zeros(2).view(type("Quantity", (np.ndarray,), {}))])
def test_what_would_lose_data_is_refused_by_path(path, array):
    with pytest.raises(nestsave.UnsupportedTypeError, match="cannot save a/0"):
        nestsave.save(path, {"a": [array]})


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_keeping_one_tensor_keeps_only_its_memory(path):
    def resident():
        return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE

    nestsave.save(path, [np.full(250_000, n, np.float32) for n in range(200)], durable=False)
    loaded = nestsave.load(path)
    kept, before = loaded[100][5:], resident()
    del loaded
    gc.collect()
    assert before - resident() > 190e6
    assert (kept == 100).all()


def test_nothing_keeps_a_tensor_alive_after_a_save_or_a_load(path, compression):
    gc.disable()
    try:
        array = weights(3_000_000)
        nestsave.save(path, {"a": [array]}, compression=compression)
        references = [weakref.ref(array), weakref.ref(nestsave.load(path)["a"][0].base)]
        del array
        assert [reference() is None for reference in references] == [True, True]
    finally:
        gc.enable()


def test_a_tensor_and_a_bytes_value_over_4_gib(path):
    length = 2**32 + 5
    array = np.zeros(length, np.uint8)
    marks = [0, 2**31 - 1, 2**31, 2**32, length - 1]
    array[marks] = range(1, 6)
    nestsave.save(path, array, durable=False)
    assert nestsave.load(path, mmap=True)[marks].tolist() == [1, 2, 3, 4, 5]
    nestsave.save(path, bytes(length), compression="zstd", durable=False)
    loaded = nestsave.load(path)
    assert (type(loaded), len(loaded)) == (bytes, length)


@pytest.mark.parametrize("rows", [511, 512, 513, 1100])
def test_transposed_tensor_of_several_tiles(again, rows):
    array = weights(rows, 3, 40).transpose(2, 1, 0)[::-1]
    assert_same(again(array, chunk_bytes=50_000), array)


def test_equal_structures_keep_their_own_alignment(again):
    arrays = [np.zeros(2, np.dtype("i4,i4", align=align)) for align in (True, False)]
    assert [array.dtype.isalignedstruct for array in again(arrays)] == [True, False]


def test_padding_and_empty_structures_are_restored(path):
    padded = np.frombuffer(bytes(range(16)), np.dtype("i1,i4", align=True))
    nestsave.save(path, [padded, padded, np.zeros(3, [])])
    target = [padded.copy(), padded.copy(), np.zeros(3, [])]
    assert [bytes(array.data) for array in nestsave.load(path, like=target)[:2]] == [bytes(range(16))] * 2
    assert nestsave.load_into(path, target).ok
