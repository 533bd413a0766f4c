import collections
import fnmatch

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same, blocks, flip, weights

import nestsave
from nestsave.tree.erase import erase
from nestsave.tree.select import select

Pair = collections.namedtuple("Pair", "w b")
STATE = {"enc": [Pair(1, 2), Pair(3, 4)], "head": {"w": 5, "b": 6}, "b": 7, "x/y": {"z": 8}, "none": {}}


@pytest.mark.parametrize(
    "patterns, expected",
    [
        ("head", {"head": {"w": 5, "b": 6}}),
        ("head/**", {"head": {"w": 5, "b": 6}}),
        ("*/w", {"head": {"w": 5}}),
        ("enc/1/w", {"enc": [None, Pair(3, None)]}),
        ("**/b", {"enc": [Pair(None, 2), Pair(None, 4)], "head": {"b": 6}, "b": 7}),
        (["!enc", "!**/b"], {"head": {"w": 5}, "x/y": {"z": 8}, "none": {}}),
        (["!head/b", "h*", "x/*/z"], {"head": {"w": 5}, "x/y": {"z": 8}}),
    ],
)
def test_select_keeps_positions_on_save_and_on_load(again, path, patterns, expected):
    assert_same(again(STATE, select=patterns), expected)
    nestsave.save(path, STATE)
    assert_same(nestsave.load(path, select=patterns), expected)


def matches(pattern, steps):
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(matches(pattern[1:], steps[skip:]) for skip in range(len(steps) + (len(pattern) > 1)))
    return bool(steps) and fnmatch.fnmatchcase(steps[0], pattern[0]) and matches(pattern[1:], steps[1:])


@given(
    st.lists(st.sampled_from(["**", "*", "a", "a*", "*b", "ab", "*a*"]), min_size=1, max_size=4),
    st.lists(st.text("ab", min_size=1, max_size=3), min_size=1, max_size=4),
)
def test_patterns_agree_with_a_slow_matcher(pattern, steps):
    state = 1
    for step in reversed(steps):
        state = {step: state}
    try:
        found = bool(select(erase(state), "/".join(pattern)))
    except nestsave.MismatchError:
        found = False
    assert found == matches(pattern, steps)


def test_at_makes_a_subtree_the_root(path):
    nestsave.save(path, STATE | {0: "int", "0": "str"})
    assert_same(nestsave.load(path, at="enc/1"), Pair(3, 4))
    assert nestsave.load(path, at="head", select="w") == {"w": 5}
    assert [nestsave.load(path, at=at) for at in ("0", (0,), "x/y/z", ("x/y", "z"), "/b")] == ["str", "int", 8, 8, 7]


def test_absent_paths_show_near_misses(path):
    nestsave.save(path, STATE)
    with pytest.raises(nestsave.MismatchError, match=r"state\.nest: nothing is at haed/w.*did you mean head"):
        nestsave.load(path, at="haed/w")
    with pytest.raises(nestsave.MismatchError, match=r"'haed/\*' matches nothing; did you mean head"):
        nestsave.load(path, select=["b", "haed/*"])
    with pytest.raises(nestsave.MismatchError, match="leaves nothing"):
        nestsave.load(path, select="!*")


def test_save_gets_past_what_it_leaves_out(again, path):
    assert again({"a": 1, "lock": object(), "frozen": weights(10_000)}, select="a") == {"a": 1}
    assert blocks(path) == []


def test_descriptions_stay_with_their_container(again):
    state = collections.OrderedDict(a=1, b=2)
    state._metadata = {"version": 1}
    loaded = again(state, select="a")
    assert (loaded, loaded._metadata) == ({"a": 1}, {"version": 1})


def test_part_of_a_masked_array_is_not_passed_off_as_one(again):
    loaded = again({"m": np.ma.array([1, 2], mask=[0, 1])}, select="m/data")["m"]
    assert_same((loaded.data, loaded.mask), (np.array([1, 2]), None))


def test_damage_elsewhere_does_not_stop_a_partial_load(path, compression):
    state = {"a": weights(5000), "b": weights(5000, seed=1)}
    nestsave.save(path, state, compression=compression)
    flip(path, blocks(path)[0].offset + 100)
    with pytest.raises(nestsave.CorruptFileError, match=r"state\.nest: damaged .* in a\. ") as caught:
        nestsave.load(path)
    assert caught.value.paths == ["a"]
    assert_same(nestsave.load(path, select="!a"), {"b": state["b"]})
    assert_same(nestsave.load(path, at="b"), state["b"])


def test_part_of_a_model_output(again):
    import torch
    from transformers.modeling_outputs import CausalLMOutput

    loaded = again(CausalLMOutput(loss=torch.ones(1), logits=torch.ones(2)), select="logits")
    assert (list(loaded), loaded.loss, loaded.logits.shape) == (["logits"], None, (2,))


def test_thousands_of_exact_paths(again):
    state = {f"layer.{n}.lora": n for n in range(20_000)}
    assert list(again(state, select=list(state)[::2]).values()) == list(range(0, 20_000, 2))
