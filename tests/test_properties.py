"""What holds for every tree, under every option."""

import numpy as np
import pytest
import strategies
from effort import scaled, tally
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from support import assert_same

import nestsave


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("properties")


@given(strategies.trees, strategies.metadata, strategies.save_options, strategies.load_options)
def test_any_tree_comes_back_under_any_options(folder, tree, metadata, saving, loading):
    nestsave.save(path := folder / "tree.nest", tree, metadata=metadata, durable=False, **saving)
    nestsave.verify(path)
    assert_same(nestsave.load(path, **loading), tree)
    with nestsave.open(path) as file:
        assert_same(file.metadata, metadata)
    tally["examples: trees"] += 1


@settings(max_examples=scaled(60, 600))
@given(strategies.trees, strategies.save_options, strategies.save_options)
def test_converting_any_file_gives_the_bytes_that_saving_would(folder, tree, before, after):
    nestsave.save(folder / "direct.nest", tree, durable=False, **after)
    nestsave.save(path := folder / "converted.nest", tree, durable=False, **before)
    nestsave.convert(path, path, durable=False, **after)
    assert path.read_bytes() == (folder / "direct.nest").read_bytes()
    tally["examples: conversions"] += 1


@given(st.data(), strategies.arrays, st.booleans(), strategies.save_options)
def test_slices_equal_numpys(folder, data, array, pooled, saving):
    others = list(np.zeros((260 * pooled, 1), array.dtype))
    nestsave.save(path := folder / "slices.nest", [*others[:9], array, *others[9:]], durable=False, **saving)
    with nestsave.open(path) as file:
        for _ in range(5):
            index = data.draw(npst.basic_indices(array.shape, allow_newaxis=True))
            assert_same(file[9 * pooled][index], array[index])
            tally["examples: slices"] += 1
