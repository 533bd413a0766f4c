"""What is done for many tensors at once must equal what is done for each alone."""

import collections
import dataclasses
import gc
import pickle
import random
import weakref

import numpy as np
import pytest
from support import assert_same

import nestsave
from nestsave import destinations, flat
from nestsave.restoring import checks, matching, specs
from nestsave.store import arrays
from nestsave.tensors import regions
from nestsave.tree import live
from nestsave.tree.names import Names, NodeNames

Pair = collections.namedtuple("Pair", "a b")
KEYS = ["a", "b", "c", "0", 0, 1, True, None, "a.b", "a/b", "b.0", ""]


@dataclasses.dataclass
class Layer:
    a: object
    b: object


class Noted(dict):
    pass


class Stateful:
    def __init__(self, state):
        self.state = state

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def random_tree(seed, values, changes=0.0):
    """The same for one seed, but for its numbers and a share of `changes`."""
    chance, changing, numbers, made = random.Random(seed), random.Random(seed), np.random.default_rng(values), []

    def choice(options):
        usual = chance.choice(options)
        return changing.choice(options) if changing.random() < changes else usual

    def leaf():
        kind, shape, dtype = choice("tttttTvpo"), choice([(), (2,), (2, 3), (2, 3), (0,)]), choice(["f4", "f4", ">i2"])
        earlier, value = made[choice(range(99)) % len(made)] if made else None, choice([None, 0, -0.0, 1, True, len])
        if kind in "Tvp" and earlier is not None and earlier.ndim:
            return {"T": earlier.T, "v": earlier, "p": earlier[:1]}[kind]
        made.append(np.array(numbers.random(shape) * 100, dtype))
        return value if kind == "o" else made[-1]

    def node(depth):
        if not depth or chance.random() < 0.2:
            return leaf()
        children = [node(depth - 1) for _ in range(3)][: choice([2, 3, 3])]
        entries = dict(zip([choice(KEYS) for _ in range(3)], children))
        (noted := Noted(entries)).c = 5
        records = Pair(*children[:2]), Layer(*children[:2])
        return choice([entries, entries, entries, children, Stateful(entries), noted, *records])

    # So many are pooled, and neighbours in a block.
    return {"tree": node(3), "pool": [np.full(2, values + at, choice(["f4", "i2"])) for at in range(seed % 2 * 260)]}


def one_by_one(patch):
    def want_each(reader, request, tensors, outs):
        for tensor, out in zip(tensors.tolist(), outs):
            arrays.want_region(reader, request, tensor, regions.whole(out.shape), out)

    patch.setattr(NodeNames, "twins", lambda self, _: np.full(len(self.hidden), -1))
    patch.setattr(matching._Matcher, "_exact_fits", lambda *_: {})
    patch.setattr(specs, "specs_of", lambda tensors: ([None], [0] * len(tensors)))
    patch.setattr(live, "_places", lambda tensors, _: [None] * len(tensors))
    patch.setattr(checks, "_crowded", lambda fills: [f for f in fills if type(f.source) is int and f.tensor.size])
    patch.setattr(destinations, "want_tensors", want_each)
    patch.setattr(flat, "_numpy_zeros", np.zeros_like)


def outcome(action, scratch):
    """A report, an error or a tree, in a form that can be compared."""
    try:
        result = action()
    except nestsave.NestsaveError as error:
        return str(error), getattr(error, "report", None)
    if isinstance(result, nestsave.Report):
        return result
    nestsave.save(scratch, result, durable=False)
    return scratch.read_bytes()


@pytest.mark.parametrize("seed", range(80))
def test_shortcuts_change_no_result(path, monkeypatch, seed):
    chance = random.Random(-seed)
    changes, options = chance.choice([0, 0.02, 0.1]), {"missing": "keep", "unexpected": "ignore", "cast": seed % 3 > 0}
    nestsave.save(path, random_tree(seed, 1), durable=False)

    def outcomes():
        target = random_tree(seed, 2, changes)
        actions = [
            lambda: nestsave.compare(path, target),
            lambda: nestsave.load(path, like=target, **options),
            lambda: nestsave.zeros_like(target),
            lambda: nestsave.ravel(target),
            lambda: nestsave.load_into(path, target, **options),
            lambda: target,
        ]
        return [outcome(action, path.with_name("result")) for action in actions]

    quick = outcomes()
    one_by_one(monkeypatch)
    assert quick == outcomes()


@pytest.mark.parametrize("seed", range(10))
def test_runs_of_parts_unravel_as_each_part_does(seed):
    chance = random.Random(seed)
    tree = [np.full(chance.choice([(), (2,), (2, 3), (2, 3), (0, 2)]), at, np.float32) for at in range(40)]
    tree += chance.sample(tree, 3)
    vector, axes = nestsave.ravel(tree)
    views = axes.unravel(vector)
    assert_same(views, [vector[axes[str(at)]].reshape(like.shape) for at, like in enumerate(tree)])
    assert all(np.shares_memory(view, vector) for view in views if view.size)


@pytest.mark.parametrize("seed", range(10))
def test_a_name_is_the_same_in_whatever_order_its_paths_come(seed):
    chance, names = random.Random(seed), Names()
    stem = chance.choices(["a", "b", "", "0"], k=100)
    paths = [[*stem[: chance.randrange(100)], *chance.choices("xy", k=chance.randint(1, 40))] for _ in range(60)]
    found = [names.parse(chance.choice("./").join(steps)) for steps in paths]
    assert names.texts(found) == ["/".join(steps) for steps in paths]
    assert found == [names.find("/".join(steps)) for steps in paths]
    assert len(names.steps) == 1 + len({tuple(steps[: at + 1]) for steps in paths for at in range(len(steps))})


def test_a_report_does_not_keep_the_target_alive(path):
    nestsave.save(path, {"w": np.ones(2)})
    target = {"w": np.zeros(2)}
    report, watched = nestsave.load_into(path, target), weakref.ref(target.pop("w"))
    gc.collect()
    assert watched() is None and pickle.loads(pickle.dumps(report)).loaded == ["w"]
