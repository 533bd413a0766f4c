"""Tests on a real GPU. `make gpu` runs them."""

import numpy as np
import pytest
import torch
from support import assert_same, weights

import nestsave
from nestsave.tensors import staging

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


@pytest.fixture(params=["cupy", "own copies"])
def staged(request, monkeypatch):
    if request.param == "cupy":
        pytest.importorskip("cupy")
    else:
        monkeypatch.setattr(staging, "unavailable", lambda: "cupy is not installed")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn])
def test_torch(staged, path, compression, dtype):
    last = torch.cuda.device_count() - 1
    tensor = torch.randn(3000, 1001, device="cuda").to(dtype)
    state = [tensor, tensor.T, tensor[5:, ::3], tensor[0, 0], tensor.to(last), torch.ones(2), tensor.detach()]
    nestsave.save(path, state, compression=compression)
    loaded = nestsave.load(path, device=f"cuda:{last}")
    assert {each.device.index for each in loaded} == {last}
    assert loaded[0] is loaded[-1]
    assert_same([each.cpu() for each in loaded], [each.cpu() for each in state])
    assert_same(nestsave.load(path), [each.cpu() for each in state])


@pytest.mark.parametrize("background", [False, True])
def test_a_save_sees_queued_work(staged, path, background):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(1 << 22, device="cuda")
        torch.cuda._sleep(1 << 29)
        tensor += 1
        future = (nestsave.save_async if background else nestsave.save)(path, tensor)
        tensor += 1
        if background:
            future.result()
        assert nestsave.load(path, device="cuda").eq(1).all()


def test_load_into_strided_memory(staged, path):
    nestsave.save(path, [weights(500, 700)])
    target = torch.zeros(700, 500, device="cuda").T
    nestsave.load_into(path, [target])
    assert_same(target.cpu().numpy(), weights(500, 700))


def test_cupy(again):
    cupy = pytest.importorskip("cupy")
    array = cupy.asarray(weights(2000, 1000))
    loaded = again([array, array[::-1, ::2], array, cupy.empty(0)])
    assert loaded[0] is loaded[2]
    assert_same([each.get() for each in loaded[:2]], [weights(2000, 1000), weights(2000, 1000)[::-1, ::2]])


def test_jax(staged, again):
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX for CUDA")
    array = jax.numpy.asarray(weights(3000, 1000), "bfloat16")
    state = [array, array, array[0], array.astype("int4")]
    loaded = again(state)
    assert_same(loaded, state)
    assert all(each.devices() == array.devices() for each in loaded)


def test_a_full_device_is_a_clear_error(path):
    nestsave.save(path, np.zeros(1 << 28, np.uint8))
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-4)
    try:
        with pytest.raises(MemoryError, match="no room"):
            nestsave.load(path, to="torch", device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
