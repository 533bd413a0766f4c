import concurrent.futures

import numpy as np
import pytest
from support import assert_same, blocks, flip, weights

import nestsave

STATE = {"layers": [{"w": weights(4, 3)}, {"w": weights(2)}], "step": 7, 0: weights(1), "0": b"x" * (1 << 20)}


@pytest.fixture
def file(path):
    nestsave.save(path, STATE, metadata={"run": "a"})
    with nestsave.open(path) as opened:
        yield opened


def test_browsing(file):
    assert file.metadata == {"run": "a"}
    assert file.paths() == ["layers/0/w", "layers/1/w", (0,)]
    assert (file["step"], file["0"]) == (7, STATE["0"])
    assert (list(file), len(file["layers"]), file["layers"].paths()) == (list(STATE), 2, ["0/w", "1/w"])
    assert ("layers/1" in file, "layers/2" in file) == (True, False)
    tensor = file["layers"][-2]["w"]
    assert (tensor.shape, tensor.dtype, len(tensor)) == ((4, 3), np.float32, 4)
    assert_same(np.asarray(tensor), weights(4, 3))
    assert repr(tensor) == "<lazy tensor layers/0/w: float32 (4, 3), 48 B>"


def test_reprs_show_the_tree_as_plain_text(path):
    nestsave.save(path, {"<script>\x1b[2J": weights(2, 3)})
    with nestsave.open(path) as file:
        assert "<script>\\x1b[2J  float32 (2, 3)" in repr(file)
        assert "&lt;script&gt;" in file._repr_html_()
        assert "<script>" not in file._repr_html_()


def test_bad_paths_and_indices(file):
    with pytest.raises(KeyError, match=r"nothing is at layer/0.*did you mean layers"):
        file["layer/0"]
    for index, message in ((4, "out of bounds"), ((0, 0, 0), "too many"), ([0], "only integers"), (True, "only")):
        with pytest.raises(IndexError, match=f"layers/0/w: .*{message}"):
            file["layers/0/w"][index]
    tensor = file["layers/0/w"]
    file.close()
    with pytest.raises(ValueError, match="closed"):
        tensor[0]


def test_a_slice_reads_only_its_blocks(path, compression):
    array = weights(8, 1000)
    nestsave.save(path, {"w": array}, compression=compression, chunk_bytes=2000)
    flip(path, blocks(path)[5].offset + 50)  # the second half of row 2
    with nestsave.open(path) as file:
        for index in (np.s_[3:], np.s_[1::2], np.s_[:, :500], np.s_[::-1, 499]):
            assert_same(file["w"][index], array[index])
        with pytest.raises(nestsave.CorruptFileError, match=r"in w\."):
            file["w"][2, 500]


def test_threads_share_a_file_that_was_replaced(path, compression):
    array = weights(64, 20_000)
    nestsave.save(path, {"w": array}, compression=compression)
    with nestsave.open(path) as file, concurrent.futures.ThreadPoolExecutor(8) as pool:
        nestsave.save(path, None)
        assert_same(list(pool.map(lambda row: file["w"][row], range(64))), list(array))
