"""Burn's own PyTorch test files, converted and then restored into modules laid out as in Burn's tests."""

import json

import numpy as np
import pytest
from support import ROOT

import nestsave

PUBLIC = ROOT.parent / "shared/foreign/public"
CHAINED = {
    r"(.+)\.block\.0\.(.+)": r"\1.conv.\2",
    r"(.+)\.block\.1\.(.+)": r"\1.bn.\2",
    r"layer\.([0-9])\.(.+)": r"layer.blocks.\1.\2",
}
pytestmark = pytest.mark.skipif(not PUBLIC.is_dir(), reason="the public samples are not here")


def entries(name):
    found = json.loads((PUBLIC / f"{name}.pt.expected.json").read_text())
    return [entry for entry in found if not entry["key"].endswith("num_batches_tracked")]


def module(name):
    """Zeros at the keys that Burn arrives at, with lists where those count."""

    def level(pairs):
        if not pairs[0][0]:
            return np.zeros(pairs[0][1]["shape"], pairs[0][1]["dtype"])
        heads = dict.fromkeys(steps[0] for steps, _ in pairs)
        members = {head: level([(steps[1:], entry) for steps, entry in pairs if steps[0] == head]) for head in heads}
        return list(members.values()) if "0" in members else members

    return level([(entry["remapped"].split("."), entry) for entry in entries(name)])


def assert_restored(tree, name):
    for entry in entries(name):
        value = tree
        for step in entry["remapped"].split("."):
            value = value[int(step) if isinstance(value, list) else step]
        assert (value.flat[0], value.sum(dtype=float)) == (entry["first"], pytest.approx(entry["sum"]))


@pytest.mark.parametrize("nest", [False, True])
@pytest.mark.parametrize(
    "name, options, insufficient",
    [
        ("key_remap", {"rename": {r"conv\.(.*)": r"\1"}}, {}),
        (
            "key_remap_chained",
            {"rename": CHAINED, "unexpected": "ignore"},
            {"rename": dict(list(CHAINED.items())[:2]), "unexpected": "ignore"},
        ),
        ("non_contiguous_indexes", {"renumber": True}, {}),
        ("top_level_key", {"at": "my_state_dict"}, {}),
        ("enum_depthwise_false", {}, None),
        ("enum_depthwise_true", {}, None),
    ],
)
def test_restores_as_burn_does(name, options, insufficient, nest, path):
    nestsave.convert(PUBLIC / f"{name}.pt", path, nest=nest, durable=False)
    assert_restored(nestsave.load(path, like=module(name), **options), name)
    if insufficient is not None:
        with pytest.raises(nestsave.MismatchError, match="missing"):
            nestsave.load(path, like=module(name), **insufficient)


def test_the_file_picks_the_enum_variant(path):
    variants = ("enum_depthwise_false", "enum_depthwise_true")
    for name in variants:
        nestsave.convert(PUBLIC / f"{name}.pt", path, durable=False)
        assert [each for each in variants if not nestsave.compare(path, module(each)).missing] == [name]


def test_a_field_without_a_tensor_is_named(path):
    nestsave.convert(PUBLIC / "missing_module_field.pt", path, durable=False)
    target = module("missing_module_field") | {"do_not_exist_in_pt": {"weight": np.zeros(2)}}
    with pytest.raises(nestsave.MismatchError, match="do_not_exist_in_pt"):
        nestsave.load_into(path, target)


def test_convert_applies_the_same_rules(path):
    nestsave.convert(PUBLIC / "key_remap_chained.pt", path, rename=CHAINED, select="!*num_batches_tracked")
    assert list(nestsave.load(path)) == [entry["remapped"] for entry in entries("key_remap_chained")]
