import ml_dtypes
import numpy as np
import pytest
import zstandard
from support import assert_same, blocks, flip, weights

import nestsave

N = 300_000
rng = np.random.default_rng(0)
DATA = {
    "zeros": np.zeros(N, np.float32),
    "mask": np.tri(600, dtype=np.float32),
    "bools": rng.random(N) < 0.1,
    "tokens": rng.zipf(1.3, N) % 50_000,
    "ramp": np.arange(N),
    "tiled": np.tile(weights(1000), 300),
    "tiled twice": np.tile(weights(60_000), 2),
    "half zero": np.concatenate([weights(100_000), np.zeros(30_000, np.float32)]),
    "repeated": weights(N // 3).repeat(3),
    "text": np.frombuffer(b"the quick brown fox %d " * 20_000 % tuple(range(20_000)), np.uint8),
    **{f"sparse {p}": weights(N) * (rng.random(N) < p) for p in (0.01, 0.1, 0.5, 0.9)},
    **{
        f"codebook {size} {np.dtype(dtype).name}": rng.choice(weights(size, dtype=dtype), N)
        for size in (4, 64, 256, 4096)
        for dtype in (np.float16, np.float32, np.float64)
    },
}


@pytest.mark.parametrize("name", DATA)
def test_never_much_larger_than_plain_zstd(again, path, name):
    assert_same(again(DATA[name], compression="zstd"), DATA[name])
    data, at = DATA[name].tobytes(), 0
    for block in blocks(path):
        assert block.stored <= 1.1 * len(zstandard.compress(data[at : at + block.length], 1)) + 128
        at += block.length


@pytest.mark.parametrize("dtype, ratio", [(ml_dtypes.bfloat16, 0.69), (np.float32, 0.85)])
@pytest.mark.parametrize("level", [None, 1, 9])
def test_weights_come_near_their_entropy(again, path, dtype, ratio, level):
    state = weights(1000, 333, dtype=dtype)
    assert_same(again(state, compression="zstd", level=level), state)
    assert sum(block.stored for block in blocks(path)) < ratio * state.nbytes


def test_noise_is_stored_raw(again, path):
    state = rng.integers(2**32, size=1001, dtype=np.uint32)
    assert_same(again(state, compression="zstd", chunk_bytes=2400), state)
    assert blocks(path)[0].verbatim


@pytest.mark.parametrize("length", [0, 1, 4095, 4096, 4097, 8192])
def test_lengths_around_a_block(again, path, compression, length):
    state = (np.arange(length) % 7).astype(np.uint8)
    assert_same(again(state, compression=compression, chunk_bytes=4096), state)
    assert len(blocks(path)) == -(-length // 4096)


def test_damaged_pool_chunk_names_its_tensors(path):
    state = {f"t{n}": weights(250, seed=n) for n in range(300)}
    nestsave.save(path, state, compression="zstd", chunk_bytes=3000)
    flip(path, blocks(path)[1].offset + 500)
    with pytest.raises(nestsave.CorruptFileError, match=r"in t3, t4, t5\. "):
        nestsave.load(path)
    assert_same(nestsave.load(path, at="t6"), state["t6"])


def test_frame_that_expands_past_its_declared_size_is_refused(path):
    nestsave.save(path, weights(100_000), compression="zstd")
    with open(path, "r+b") as file:
        file.seek(blocks(path)[0].offset)
        file.write(zstandard.compress(bytes(1 << 28)))
    with pytest.raises(nestsave.CorruptFileError, match="damaged"):
        nestsave.load(path, verify=False)


@pytest.mark.parametrize(
    "options, message",
    [
        ({"compression": "gzip"}, "unknown compression 'gzip'"),
        ({"compression": "zstd", "level": 23}, "from 1 to 22"),
        ({"level": 3}, "needs compression"),
        ({"chunk_bytes": 0}, "chunk_bytes"),
        ({"threads": 0}, "threads"),
    ],
)
def test_bad_options(path, options, message):
    with pytest.raises(ValueError, match=message):
        nestsave.save(path, 1, **options)
