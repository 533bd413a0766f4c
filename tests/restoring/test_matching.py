import re

import numpy as np
import pytest
from support import assert_same, weights

import nestsave
from nestsave import MismatchError


def zeros(*shape):
    return np.zeros(shape, np.float32)


def refusal(path, target, **options):
    with pytest.raises(MismatchError) as caught:
        nestsave.load_into(path, target, **options)
    return caught.value


def test_one_error_has_every_difference_and_nothing_changes(path):
    saved = {"ok": weights(2), "fc.weight": weights(2, 3), "fc.bias": weights(2), "embed": weights(4, 2)}
    nestsave.save(path, saved | {"half": np.ones(1, np.float16), "blocks": [(), ()]})
    target = {"ok": zeros(2), "head": {"weight": zeros(2, 3), "bias": zeros(2)}, "embed": zeros(2, 4)}
    target |= {"half": zeros(1), "blocks": []}
    error = refusal(path, target)
    assert str(error).splitlines() == [
        f"{path} does not fit the target: 2 missing, 2 unexpected, 1 of another shape, 1 of another dtype,"
        " 1 of another length. Nothing was changed.",
        '  missing     head/weight, head/bias  (the file has fc/weight, fc/bias: rename={r"^fc/": "head/"}?)',
        '  unexpected  fc/weight, fc/bias  (unexpected="ignore" skips them)',
        "  shape       embed  file (4, 2), target (2, 4)  (transposed? load_into a transposed view of it)",
        "  dtype       half  file float16, target float32  (cast=True converts it)",
        "  length      blocks  file 2, target 0",
    ]
    assert not target["ok"].any() and not error.report.ok
    assert error.report == nestsave.compare(path, target)


def test_each_option_relaxes_one_thing(path):
    nestsave.save(path, {"extra": 1, "half": np.ones(1, np.float16)})
    options = {"missing": "keep", "unexpected": "ignore", "cast": True}
    for left_out in options:
        refusal(path, {"new": zeros(2), "half": zeros(1)}, **{k: v for k, v in options.items() if k != left_out})
    report = nestsave.load_into(path, {"new": zeros(2), "half": zeros(1)}, **options)
    assert (report.ok, report.missing, report.unexpected, list(report.mismatched)) == (
        True,
        ["new"],
        ["extra"],
        ["half"],
    )
    error = refusal(path, {"half": zeros(2)}, **options)
    assert "target: 1 of another shape." in str(error) and error.report.unexpected == ["extra"]


def test_a_list_may_be_shorter_or_longer_only_when_that_is_allowed(path):
    nestsave.save(path, {"layers": [weights(1), weights(1)]})
    for count, allows, other in ((3, {"missing": "keep"}, {"unexpected": "ignore"}), (0, {"unexpected": "ignore"}, {})):
        target = {"layers": [zeros(1) for _ in range(count)]}
        refusal(path, target, **other)
        assert nestsave.load_into(path, target, **allows).mismatched["layers"][:3] == ("length", 2, count)


def test_rules_apply_in_order(path):
    nestsave.save(path, {"net.conv.w": weights(2), "net.norm.gamma": weights(3), "same": 1})
    target = {"conv": {"w": zeros(2)}, "bn": {"scale": zeros(3)}, "same": 0}
    report = nestsave.load_into(
        path, target, rename={r"^net\.": "", re.compile("^NORM/(.*)", re.I): r"bn.\1", "gamma$": "scale"}
    )
    assert report.renamed == {"net/conv/w": "conv/w", "net/norm/gamma": "bn/scale"}
    assert_same(target, {"conv": {"w": weights(2)}, "bn": {"scale": weights(3)}, "same": 1})


def test_a_function_can_swap_paths(path):
    nestsave.save(path, {"a": 1, "b": 2})
    assert nestsave.load(path, like={"a": 0, "b": 0}, rename={"a": "b", "b": "a"}.get) == {"a": 2, "b": 1}


def test_a_rule_that_matches_nothing_and_a_collision_are_errors(path):
    nestsave.save(path, {"encoder": {"w": 1}, "decoder": {"w": 2}})
    assert "rule ^encodr/ matches nothing; did you mean encoder/w" in str(refusal(path, {}, rename={"^encodr/": ""}))
    error = refusal(path, {"w": 0}, rename={"^..coder/": ""}, unexpected="ignore")
    assert "gives encoder/w and decoder/w the same path, w" in str(error)


def test_renumber_pairs_positions_both_ways(path):
    gaps = {f"net.{2 * n}.w": weights(2, seed=n) for n in range(12)}
    dense = {"net": [{"w": weights(2, seed=n)} for n in range(12)]}
    spaced = {"net": [layer for each in dense["net"] for layer in (np.tanh, each, ())]}
    for saved, wanted in ((gaps, dense), (dense, gaps), (gaps, spaced), (spaced, dense)):
        nestsave.save(path, saved)
        error = refusal(path, nestsave.zeros_like(wanted))
        assert "renumber=True?" in str(error) and "rename=" not in str(error)
        assert_same(nestsave.load(path, like=nestsave.zeros_like(wanted), renumber=True), wanted)


def test_renumber_does_not_hide_an_extra_layer(path):
    nestsave.save(path, {"0": weights(1), "2": weights(1), "4": weights(1)})
    assert nestsave.compare(path, [zeros(1), zeros(1)], renumber=True).unexpected == ["2"]


@pytest.mark.parametrize(
    ("old", "new", "rules"),
    [
        ("module/{}/w", "{}/w", {"^module/": ""}),
        ("{}/w", "_orig_mod/{}/w", {"^": "_orig_mod/"}),
        ("model/{}/w", "model/module/{}/w", {"^model/": "model/module/"}),
        ("h/{}/kernel", "h/{}/weight", {"/kernel$": "/weight"}),
        ("h/{}/attn/w", "h/{}/attention/w", {"/attn/": "/attention/"}),
    ],
)
def test_the_suggested_rename_works(path, old, new, rules):
    other = {"step": 1} if "model" in old else {}
    nestsave.save(path, {old.format(n): weights(2, seed=n) for n in range(30)} | other)
    target = {new.format(n): zeros(2) for n in range(30)} | other
    assert refusal(path, target).report.suggested_rename == rules
    assert len(nestsave.load_into(path, target, rename=rules).renamed) == 30


def test_thousands_of_mismatches_fit_twenty_lines(path):
    count = range(3000)
    nestsave.save(path, {kind: {f"old{n}" if kind == "a" else n: zeros(1) for n in count} for kind in "abc"})
    target = {
        "a": {f"new{n}": zeros(2) for n in count},
        "b": [zeros(2) for _ in count],
        "c": [np.zeros(1) for _ in count],
    }
    error = refusal(path, target)
    assert len(str(error).splitlines()) <= 20 and len(str(error.report).splitlines()) <= 20
    assert (len(error.report.missing), len(error.report.unexpected), len(error.report.mismatched)) == (3000, 3000, 6000)


def test_names_are_printed_as_plain_text(path):
    nestsave.save(path, {"\x1b[2J": {"w": zeros(1)}, "s": "\x1b[31m"})
    error = refusal(path, {"a\nb": {"w": zeros(1)}, "s": zeros(1)})
    assert "\x1b" not in str(error) + str(error.report) and len(str(error).splitlines()) == 4
