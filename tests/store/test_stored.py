from support import assert_same, weights

import nestsave
from nestsave.store.arrays import Stored
from nestsave.store.reader import Reader


def test_tensors_stream_from_one_file_into_another(path, tmp_path, compression):
    state = [weights(30_000), *(weights(5, seed=n) for n in range(300))]
    nestsave.save(path, state, compression=compression, chunk_bytes=7000)
    with Reader(path) as reader:
        sources = [Stored(reader, number) for number in range(len(state))]
        nestsave.save(tmp_path / "copy", [*sources, sources[0]], chunk_bytes=10_000)
    loaded = nestsave.load(tmp_path / "copy")
    assert_same(loaded[:-1], state)
    assert loaded[0] is loaded[-1]
