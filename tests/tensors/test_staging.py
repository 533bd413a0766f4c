"""The ring's logic, against a stand-in device. `test_gpu.py` has the tests for real ones."""

import sys

import jax
import jax.numpy as jnp
import late_cupy
import numpy as np
import pytest
import torch
from support import assert_same, blocks, flip, run, weights

import nestsave
from nestsave import background
from nestsave.tensors import jax_adapter, staging, torch_adapter


@pytest.fixture(autouse=True)
def cupy(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", late_cupy)
    monkeypatch.setattr(staging, "_RING", staging._Ring())
    monkeypatch.setattr(staging, "SLOT_BYTES", 1 << 18)
    monkeypatch.setattr(background, "_SNAPSHOT", background._Snapshot())
    late_cupy.peak_pinned[0] = 0
    staging.unavailable.cache_clear()
    yield late_cupy
    staging.unavailable.cache_clear()
    sys.modules.pop("nestsave.tensors.cupy_adapter", None)
    background._SNAPSHOT._buffers.clear()
    assert not late_cupy.pinned


def test_mixed_state_on_two_devices_with_work_still_queued(cupy, again, compression):
    first = cupy.asarray(weights(1500, 1000))
    with cupy.Device(1):
        second = cupy.asarray(weights(300_000, seed=1))
    small = [cupy.asarray(weights(n % 3, seed=n)) for n in range(300)]
    loaded = again([first, second, first, weights(5), small], compression=compression, threads=24)
    assert loaded[0] is loaded[2]
    assert {array.device.id for array in loaded[:3]} == {0}
    assert_same([loaded[0].values, loaded[1].values, loaded[3]], [first.values, weights(300_000, seed=1), weights(5)])
    assert_same([array.values for array in loaded[4]], [weights(n % 3, seed=n) for n in range(300)])
    assert 0 < cupy.peak_pinned[0] <= staging.SLOTS * staging.SLOT_BYTES


def test_a_save_sees_work_on_the_callers_own_stream(cupy, again):
    with cupy.Stream():
        assert_same(again(cupy.asarray(weights(100)), to="numpy"), weights(100))


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.complex128])
def test_strided_arrays_are_packed_piece_by_piece(cupy, again, dtype):
    values = (np.arange(7 * 110 * 130) % 2039).reshape(7, 110, 130).astype(dtype)
    array = cupy.asarray(values)
    loaded = again([array.transpose(), array[::-2, 1:, ::3]], to="numpy", chunk_bytes=10_000)
    assert_same(loaded, [values.T, values[::-2, 1:, ::3]])


def test_to_and_device(cupy, path):
    nestsave.save(path, {"w": weights(9), "names": np.array(["a"])})
    with pytest.warns(UserWarning, match="cupy cannot hold <U1"):
        loaded = nestsave.load(path, to="cupy", device="cuda:1")
    assert loaded["w"].device.id == 1
    nestsave.save(path, loaded["w"])
    assert_same(nestsave.load(path, device="cpu"), weights(9))
    code = "import nestsave, sys; sys.modules['cupy'] = None; print(type(nestsave.load(sys.argv[1])))"
    result = run(code, path)
    assert "numpy.ndarray" in result.stdout
    assert "cupy is not installed" in result.stderr


def test_errors_are_clear_and_free_the_ring(cupy, path, monkeypatch):
    nestsave.save(path, cupy.asarray(weights(1_000_000)))
    with pytest.raises(ValueError, match="device='cuda:2' does not exist: cupy finds 2"):
        nestsave.load(path, device="cuda:2")
    with pytest.raises(ValueError, match="torch finds"):
        nestsave.load(path, to="torch", device="cuda:99")
    with pytest.raises(ValueError, match="jax finds"):
        nestsave.load(path, to="jax", device="cuda:99")
    with monkeypatch.context() as patch:
        patch.setattr(cupy, "capacity", [100])
        with pytest.raises(MemoryError, match=r"state\.nest: the device has no room for 4\.0 MB"):
            nestsave.load(path)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(cupy.cuda.runtime, "memcpyAsync", lambda *_: 1 / 0)
        nestsave.save(path, cupy.asarray(weights(5)))
    assert not cupy.pinned
    assert_same(nestsave.load(path, to="numpy"), weights(1_000_000))
    flip(path, blocks(path)[1].offset)
    with pytest.raises(nestsave.CorruptFileError):
        nestsave.load(path)


def test_to_cupy_without_cupy_or_a_driver(cupy, path, monkeypatch):
    def no_driver():
        raise RuntimeError("cudaErrorInsufficientDriver")

    monkeypatch.setattr(cupy.cuda.runtime, "getDeviceCount", no_driver)
    with pytest.raises(RuntimeError, match="no working CUDA driver"):
        nestsave.load(path, to="cupy")
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(ModuleNotFoundError, match="cupy is not installed"):
        nestsave.load(path, to="cupy")


@pytest.mark.parametrize("has_cupy", [True, False])
def test_torch_tensors_go_by_address_or_by_their_own_copies(cupy, path, monkeypatch, has_cupy):
    monkeypatch.setattr(torch_adapter, "_gpu", lambda _: 0)
    monkeypatch.setattr(torch_adapter, "device", lambda _: torch.device("cpu"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: cupy.get_current_stream())
    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setitem(sys.modules, "cupy", cupy if has_cupy else None)
    tensor, values = torch.zeros(700, 500, dtype=torch.bfloat16), torch.randn(700, 500).bfloat16()
    cupy.get_current_stream().queue.append(lambda: tensor.copy_(values))
    nestsave.save(path, [tensor, tensor.T, torch.nn.Parameter(tensor), tensor[3, 4]])
    loaded = nestsave.load(path, device="cuda")
    assert_same(loaded, [values, values.T, torch.nn.Parameter(values), values[3, 4]])
    assert loaded[0].data_ptr() == loaded[2].data_ptr()
    assert bool(cupy.peak_pinned[0]) == has_cupy


def test_jax_arrays_go_by_address(cupy, path, monkeypatch):
    monkeypatch.setattr(jax_adapter, "_gpu", lambda _: 0)
    monkeypatch.setattr(jax_adapter, "_SMALL", 1000)
    large = jnp.asarray(weights(64, 1000)).astype(jnp.float8_e4m3fn)
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), ("x",))
    state = [large, large, jnp.ones(2), jnp.arange(3000).astype(jnp.int4)]
    nestsave.save(path, [*state, jax.device_put(large, jax.NamedSharding(mesh, jax.P(None, "x")))], chunk_bytes=7000)
    assert cupy.peak_pinned[0]
    cupy.peak_pinned[0] = 0
    loaded = nestsave.load(path, device="cpu:1")
    assert_same(loaded, [*state, large])
    assert cupy.peak_pinned[0]
    assert all(array.devices() == {jax.devices("cpu")[1]} for array in loaded)


def test_jaxs_own_copies_go_slice_by_slice(again):
    array = jnp.asarray(weights(9, 50, 7))
    assert_same(again(jax_adapter._Copied(array), chunk_bytes=1000), weights(9, 50, 7))


def test_background_save_takes_a_pinned_snapshot(cupy, path):
    array = cupy.asarray(weights(1_000_000))
    future = nestsave.save_async(path, array)
    array.values[:] = 0
    future.result()
    assert cupy.peak_pinned[0] >= array.nbytes
    assert_same(nestsave.load(path, to="numpy"), weights(1_000_000))
