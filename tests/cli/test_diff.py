import ml_dtypes
import numpy as np
import pytest
from support import blocks, flip, weights

import nestsave


@pytest.fixture
def diff(cli):
    def save_and_compare(old, new, *options):
        nestsave.save("a", old, durable=False)
        nestsave.save("b", new, durable=False)
        return cli("diff", "a", "b", "--json", *options).facts

    return save_and_compare


def test_added_removed_and_changed(diff, cli):
    old = {"w": np.array([2.0, 100, 5]), "gone": {"x": 1, "y": {}}, "step": 4, "same": weights(2), "shape": weights(2)}
    facts = diff(old, {"shape": weights(3), "same": weights(2), "step": 5, "w": np.array([3.0, 110, 5]), "new": [None]})
    assert [entry["path"] for entry in facts["added"] + facts["removed"]] == ["new/0", "gone/x", "gone/y"]
    w, step, shape = facts["changed"]
    assert (w["max_abs"], w["max_rel"], w["changed"], step["max_rel"], shape["b"]) == (10, 0.5, 2, 0.25, "float32 (3,)")
    assert (facts["equal"], facts["unchanged"], facts["max_abs"]) == (False, 1, 10)
    output = cli("diff", "a", "b").stdout
    assert "~ w       abs 10, rel 0.5, 2 of 3 differ\n" in output
    assert "1 added, 2 removed, 3 changed, 1 equal\nlargest absolute change: 10 in w\n" in output


def test_exit_statuses(diff, cli):
    diff(1, 2)
    results = [cli("diff", "a", other) for other in ("a", "b", "absent", __file__)]
    assert [result.exit_code for result in results] == [0, 1, 2, 2]
    assert results[0].output == ""


@pytest.mark.parametrize(
    "old, new, expected",
    [
        (np.array([2**62]), np.array([2**62 + 1]), {"max_abs": 1}),
        (np.array([-128], "i1"), np.array([127], "i1"), {"max_abs": 255}),
        (np.array([np.nan, 1, 1]), np.array([np.nan, np.inf, 2]), {"changed": 2, "nonfinite": 1, "max_abs": 1}),
        (np.array([0.0]), np.array([-0.0]), {"changed": 1, "max_abs": 0, "max_rel": 0}),
        (np.zeros(1), np.ones(1), {"max_rel": "inf"}),
        (np.array([1 + 2**-10, 2], "f4"), np.array([1, 2], ml_dtypes.bfloat16), {"changed": 1, "max_abs": 2**-10}),
        (np.ones(2, "f4"), np.ones(2), {"changed": 0, "b": "float64 (2,)"}),
        (np.array([0j]), np.array([3 + 4j]), {"max_abs": 5}),
        (np.array(["a", "b"]), np.array(["a", "c"]), {"changed": 1, "max_abs": None}),
        (1, True, {"a": "1", "b": "True"}),
        (1, 1.0, {"changed": 0}),
        (1.0, np.array(1.0), {"b": "float64 ()"}),
        ([1], (1,), {"a": "list", "b": "tuple"}),
        ({0: 1, "0": 1}, {"0": 1, 0: 2}, {"max_abs": 1}),
    ],
)
def test_each_kind_of_change(old, new, expected, diff):
    (entry,) = diff([old], [new])["changed"]
    assert {key: entry[key] for key in expected} == expected
    assert diff([old, float("nan")], [old, float("nan")])["equal"]


def test_blocks_with_equal_checksums_are_not_read(diff, cli):
    new = weights(1 << 20)
    new[-1] = 9
    diff({"w": weights(1 << 20)}, {"w": new})
    flip("a", blocks("a")[0].offset)
    assert cli("diff", "a", "b", "--json").facts["changed"][0]["changed"] == 1
    flip("b", blocks("b")[-1].offset)
    result = cli("diff", "a", "b")
    assert (result.exit_code, result.stderr.startswith("Error: b: damaged data")) == (2, True)


def test_layouts_and_formats_do_not_count(cli):
    state = {"layers": [weights(700, 500), *(weights(3, seed=n) for n in range(300))]}
    nestsave.save("a", state, metadata={"step": 1})
    nestsave.save("b", state, metadata={"step": 1}, compression="zstd", chunk_bytes=1000)
    assert cli("diff", "a", "b").exit_code == 0
    for name in ("c.safetensors", "c.npz", "c.h5", "c.pt"):
        cli("convert", "a", name)
        assert cli("diff", "a", name, "--nest").exit_code == 0
    nestsave.save("b", state, metadata={"step": 2})
    assert "~ (metadata) step  1 → 2" in cli("diff", "a", "b").stdout


def test_at_and_select(diff, cli):
    old, new = {"m": {"a": 1, "b": 1}, "x": 1}, {"m": {"a": 1, "b": 2, "c": 3}, "x": 2}
    assert diff(old, new, "--at", "m", "--select", "!b", "--select", "!c")["equal"]
    facts = diff(old, new, "--select", "m/c")
    assert ([entry["path"] for entry in facts["added"]], facts["removed"], facts["changed"]) == (["m/c"], [], [])
    assert cli("diff", "a", "b", "--select", "nowhere").exit_code == 2


def test_a_deep_tree(diff):
    old, new = 1, 2
    for _ in range(5000):
        old, new = [old], [new]
    assert diff(old, new)["changed"][0]["path"] == "/".join("0" * 5000)
