import collections
import dataclasses
import enum
import functools
import pickle
import random
import types

import numpy as np
import pytest
from support import assert_same, weights

import nestsave
from nestsave import MismatchError, UnsupportedTypeError
from tools.resnet import RESNET_152, resnet

Layer = collections.namedtuple("Layer", "weight bias")


def test_a_dict_fills_local_classes(path):
    @dataclasses.dataclass(frozen=True, slots=True)
    class Net:
        layers: list
        act: object
        step: int

    nestsave.save(path, {"step": 7, "layers": [{"bias": weights(2), "weight": weights(2, 3)}]})
    template = Net([Layer(np.zeros((2, 3), np.float32), np.zeros(2, np.float32))], np.tanh, 0)
    assert_same(nestsave.load(path, like=template), Net([Layer(weights(2, 3), weights(2))], np.tanh, 7))
    assert template.step == 0 and not template.layers[0].weight.any()


def test_flat_and_nested_forms_match_both_ways(path):
    flat = {"h.0.attn.weight": weights(2), "h.1.attn.weight": weights(3)}
    nested = {"h": [{"attn": {"weight": weights(2)}}, {"attn": {"weight": weights(3)}}]}
    for saved, wanted in ((flat, nested), (nested, flat)):
        nestsave.save(path, saved)
        assert_same(nestsave.load(path, like=nestsave.zeros_like(wanted)), wanted)


def test_resnet_restores_into_its_shadow(path):
    state = resnet(RESNET_152, width=1)
    nestsave.save(path, state)
    assert_same(nestsave.load(path, like=nestsave.zeros_like(state)), state)
    target = nestsave.zeros_like(state)
    nestsave.load_into(path, target)
    assert_same(target, state)


def test_keys_that_read_alike_stay_apart(path):
    state = {0: weights(2), "0": weights(3), "a.b": 1, "a": {"b": 2}, "a/b": 3, "": 4, None: 5, (1, 2): 6, 0.5: 7}
    nestsave.save(path, state)
    template = {
        key: nestsave.zeros_like(value) if key in (0, "0", "a") else 0 for key, value in reversed(state.items())
    }
    assert_same(nestsave.load(path, like=template), dict(reversed(state.items())))
    assert nestsave.compare(path, {"0": weights(3)}).loaded == ["0"]


def test_every_container_keeps_its_class(path):
    class Tagged(dict):
        pass

    def state(n):
        tagged = Tagged(w=np.full(2, n))
        tagged.tag = n
        return [
            collections.OrderedDict(a=n),
            collections.defaultdict(lambda: 5, a=np.full(1, n)),
            collections.deque([n], 4),
            types.SimpleNamespace(a=n),
            collections.Counter(a=n),
            tagged,
            nestsave.record("R", ["σ²"])(np.full(1, n)),
            slice(n, None),
            {n},
            str(n) * (1 << 20),
            np.array([n, "x"], object),
            [(), {}, None],
        ]

    nestsave.save(path, state(1))
    target = state(0)
    nestsave.load_into(path, target)
    for loaded in (nestsave.load(path, like=state(0)), target):
        assert_same(loaded, state(1))
        assert (loaded[1]["new"], loaded[2].maxlen, loaded[5].tag) == (5, 4, 1)


def test_masked_arrays(path):
    nestsave.save(path, [np.ma.array([1.0, 2.0], mask=[True, False])])
    target = [np.ma.array([0.0, 0.0])]
    before = target[0]
    for loaded in (nestsave.load(path, like=target)[0], nestsave.load_into(path, target) and before):
        assert loaded.tolist() == [None, 2.0] and loaded.data[0] == 1
    assert nestsave.compare(path, [np.ma.zeros(3)]).mismatched["0"].kind == "shape"


def test_code_comes_from_the_template_and_a_difference_is_listed(path):
    nestsave.save(path, {"act": np.tanh, "same": np.exp, "bound": functools.partial(max, 1), "only_here": min})
    template = {"act": np.sin, "same": np.exp, "bound": functools.partial(max, 2), "new": abs}
    assert nestsave.load(path, like=template) == template
    report = nestsave.compare(path, template)
    assert report.ok and list(report.static) == ["act", "bound"]
    assert "tanh" in str(report) and "sin" in str(report)


def test_an_enum_takes_the_templates_class(path):
    mode = enum.Enum("Mode", "TRAIN EVAL")
    nestsave.save(path, [mode.EVAL])
    assert nestsave.load(path, like=[mode.TRAIN]) == [mode.EVAL]
    assert not nestsave.compare(path, [enum.Enum("Mode", "TRAIN").TRAIN]).ok


def test_a_registered_class_is_made_by_its_from_state(path):
    class Scaled:
        def __init__(self, values):
            self.values = values

    nestsave.register(Scaled, to_state=lambda x: {"v": x.values * 2}, from_state=lambda s: Scaled(s["v"] / 2))
    nestsave.save(path, {"s": Scaled(np.ones(2))})
    assert_same(nestsave.load(path, like={"s": Scaled(np.zeros(2))})["s"].values, np.ones(2))
    with pytest.raises(UnsupportedTypeError, match=r"cannot set s/v in place: Scaled.*like="):
        nestsave.load_into(path, {"s": Scaled(np.zeros(2))})


def test_ties_follow_the_template_not_the_file(path):
    shared = weights(4)
    nestsave.save(path, [shared, shared])
    one, other = nestsave.load(path, like=[np.zeros(4, np.float32), np.zeros(4, np.float32)])
    assert not np.shares_memory(one, other)
    one, other = nestsave.load(path, like=[np.zeros(4, np.float32)] * 2)
    assert one is other


def test_generators_of_the_template_are_left_alone(path):
    nestsave.save(path, [random.Random(1)])
    template = [random.Random(2)]
    assert nestsave.load(path, like=template)[0].random() == random.Random(1).random()
    assert template[0].random() == random.Random(2).random()


def test_numbers_and_scalar_tensors_fill_each_other(path):
    nestsave.save(path, [3, np.array(4, np.int32), 0.1, 300])
    template = [np.array(0, np.int32), 0, np.array(0, np.float64), np.array(0, np.int16)]
    expected = [np.array(3, np.int32), np.array(4, np.int32), np.array(0.1), np.array(300, np.int16)]
    assert_same(nestsave.load(path, like=template), expected)
    report = nestsave.compare(path, [np.zeros(2), "text", np.array(0, np.float32), np.array(0, np.int8)])
    assert [each.kind for each in report.mismatched.values()] == ["type", "type", "dtype", "range"]


def test_none_holds_no_data(path):
    nestsave.save(path, {"a": None, "b": weights(1), "c": None, "best": 0.5})
    report = nestsave.compare(path, {"a": weights(1), "b": None, "d": None, "best": None})
    assert (report.missing, report.unexpected, report.loaded) == (["a"], ["b"], ["best"])


def test_a_selected_file_merges_into_a_full_model(path):
    def model(n):
        return {"layers": [Layer(np.full(2, n), np.full(1, n)), 0.5 + n], "head": np.full(2, n)}

    nestsave.save(path, model(1), select="**/bias")
    with pytest.raises(MismatchError, match="3 missing"):
        nestsave.load(path, like=model(0))
    expected = {"layers": [Layer(np.full(2, 0), np.full(1, 1)), 0.5], "head": np.full(2, 0)}
    assert_same(nestsave.load(path, like=model(0), missing="keep"), expected)
    nestsave.save(path, {"run": model(1)})
    assert_same(nestsave.load(path, like=model(0), at="run", select="**/bias", missing="keep"), expected)


def test_a_root_leaf(path):
    nestsave.save(path, weights(3))
    assert_same(nestsave.load(path, like=np.zeros(3, np.float32)), weights(3))
    with pytest.raises(MismatchError, match="the root"):
        nestsave.load(path, like=np.zeros(4, np.float32))


def test_nesting_100_000_deep(path):
    def comb(value):
        tree = None
        for _ in range(100_000):
            tree = [tree, value]
        return tree

    nestsave.save(path, comb(1), durable=False)
    assert_same(nestsave.load(path, like=comb(0)), comb(1))


def test_a_class_that_cannot_be_saved_is_never_skipped(path):
    nestsave.save(path, {"a": {"w": weights(1)}})
    report = nestsave.compare(path, {"a": object(), "b": object()})
    assert "register" in report.mismatched["a"].hint and report.missing == ["b"]


def test_the_error_can_cross_processes(path):
    nestsave.save(path, {"a": 1, "c": 2})
    with pytest.raises(MismatchError) as caught:
        nestsave.load(path, like={"b": 1, "c": 0})
    assert pickle.loads(pickle.dumps(caught.value)).report == caught.value.report


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"like": [0], "missing": "ignore"}, ValueError, '"keep"'),
        ({"like": [0], "unexpected": "keep"}, ValueError, '"ignore"'),
        ({"like": [0], "strict": False}, TypeError, r"load\(\) got an unexpected keyword argument 'strict'"),
        ({"like": [0], "rename": ["a"]}, TypeError, "rename must"),
        ({"like": [0], "rename": {"(": ""}}, ValueError, "invalid"),
        ({"like": [0], "rename": lambda path: None}, TypeError, "must return a path"),
        ({"like": [0], "to": "numpy"}, ValueError, "to= cannot"),
        ({"cast": True}, ValueError, "only with like="),
    ],
)
def test_bad_options(path, options, error, message):
    nestsave.save(path, [1])
    with pytest.raises(error, match=message):
        nestsave.load(path, **options)


class Labelled(dict):
    pass


@pytest.mark.parametrize("item, attribute", [([], np.ones(2)), ([], 1), ([np.ones(3)], [])])
def test_a_key_and_an_attribute_of_one_name_fit_their_own_file(path, item, attribute):
    state = Labelled(a=item)
    state.a = attribute
    nestsave.save(path, state)
    loaded = nestsave.load(path, like=state)
    assert_same((loaded["a"], loaded.a), (item, attribute))
