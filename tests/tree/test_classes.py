import collections
import copy
import dataclasses
import enum
import pickle
import sys
import types
import typing

import numpy as np
import pytest
from support import assert_same, forge, run

import nestsave

Renamed = collections.namedtuple("OtherName", "a b")


class Typed(typing.NamedTuple):
    w: np.ndarray
    n: int = 0


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    a: int
    b: tuple


@dataclasses.dataclass
class Derived:
    a: int
    late: int = dataclasses.field(init=False)
    calls = 0

    def __post_init__(self):
        Derived.calls += 1
        self.double = np.full(2, 2 * self.a)


class Attributes(dict):
    def __init__(self, **items):
        super().__init__(items)
        self.__dict__ = self


class Guarded(collections.OrderedDict):
    def __setitem__(self, key, value):
        raise AssertionError("user code ran")


@pytest.fixture
def module(monkeypatch):
    """An imported module whose source a test can change."""
    made = types.ModuleType("changing")
    monkeypatch.setitem(sys.modules, "changing", made)
    made.define = lambda source: exec(f"import collections, dataclasses, enum\n{source}", vars(made))
    return made


@pytest.mark.parametrize("value", [Renamed(1, [2]), Typed(np.ones(2)), Frozen(1, (Frozen(2, ()),))])
def test_loaded_class_comes_back(again, value):
    assert_same(again(value), value)


def test_dataclass_keeps_other_attributes_and_runs_no_init(again):
    state = Derived(3)
    calls = Derived.calls
    loaded = again(state)
    assert (type(loaded), Derived.calls) == (Derived, calls)
    assert_same(vars(loaded), vars(state))


@pytest.mark.parametrize(
    "base, content",
    [
        *((dict, {"a": 1}), (list, [1]), (tuple, (1,)), (set, {1}), (frozenset, {1}), (collections.deque, [1])),
        *((str, "a"), (bytes, b"a"), (bytearray, b"a"), (int, 2**70), (float, 1.5), (complex, 1j)),
    ],
)
def test_subclass_keeps_contents_and_attributes(again, module, path, base, content):
    module.Sub = type("Sub", (base,), {"__module__": "changing"})
    value = module.Sub(content)
    value.note = [1]
    loaded = again(value)
    assert (type(loaded), loaded, loaded.note) == (module.Sub, value, [1])
    first = path.read_bytes()
    del module.Sub
    stand_in = nestsave.load(path)
    assert (base(stand_in), stand_in.note) == (base(value), [1])
    again(stand_in)
    assert path.read_bytes() == first


def test_dict_that_is_its_own_attributes_stays_so(again):
    loaded = again(Attributes(a=Attributes(b=1)))
    loaded.a["c"] = 2
    assert (loaded.a.b, loaded.a.c) == (1, 2)


def test_overridden_methods_do_not_run(again):
    value = Guarded()
    collections.OrderedDict.__setitem__(value, "a", 1)
    assert_same(again(value), value)


DATACLASS = "@dataclasses.dataclass\nclass C:\n    a: int\n    b: int"


@pytest.mark.parametrize(
    "later",
    [
        "del C",
        "C = 5",
        "@dataclasses.dataclass\nclass C:\n    a: int",
        DATACLASS + "\n    c: int = 0",
        DATACLASS + "\n    def __del__(self): pass",
        DATACLASS.replace("dataclass\n", "dataclass(slots=True)\n"),
        "C = collections.namedtuple('C', 'a b')",
    ],
)
def test_changed_class_gives_a_stand_in_that_saves_as_the_original(module, path, later):
    module.define(DATACLASS)
    original = module.C(1, 2)
    original.extra = 3
    nestsave.save(path, original)
    module.define(later)
    loaded = nestsave.load(path)
    assert (type(loaded).__name__, loaded._asdict(), loaded.extra) == ("C", {"a": 1, "b": 2}, 3)
    nestsave.save(path, loaded)
    module.C = type(original)
    assert vars(nestsave.load(path)) == vars(original)
    assert nestsave.load(path) == original


def test_local_classes_give_stand_ins(again):
    @dataclasses.dataclass
    class Local:
        a: int

    first, second = enum.Enum("First", "X"), enum.Enum("Second", "X")
    loaded = again([Local(1), {first.X: 1, second.X: 2}])
    assert loaded[0].a == 1
    assert [(key.name, key.value, value) for key, value in loaded[1].items()] == [("X", 1, 1), ("X", 1, 2)]


def test_enum_whose_value_changed_keeps_the_saved_one(module, path):
    module.define("class E(enum.Enum):\n    A = 1")
    nestsave.save(path, module.E.A)
    module.define("class E(enum.Enum):\n    A = 2")
    assert nestsave.load(path).value == 1


@pytest.mark.parametrize("kind", ["dataclass", "namedtuple", "subclass", "namespace", "pytree", "partial", "variable"])
@pytest.mark.parametrize(
    "name", ["os:system", "subprocess:Popen", "this:s", "trap:lazy", "trap:Armed", "builtins:eval"]
)
def test_a_file_cannot_import_or_call_anything(path, monkeypatch, kind, name):
    def spring(*_):
        pytest.fail("code ran")

    trap = types.ModuleType("trap")
    trap.__getattr__ = spring
    trap.Armed = dataclasses.make_dataclass("Armed", ["a"], namespace={"__new__": spring, "__setattr__": spring})
    monkeypatch.setitem(sys.modules, "trap", trap)
    nestsave.save(path, nestsave.record("R", ["a"])("exit 1"))
    forge(path, schema=lambda schema: schema[1].__setitem__(slice(1, 3), [kind, name]))
    before = set(sys.modules)
    assert nestsave.load(path).a == "exit 1"
    assert set(sys.modules) == before


def test_record_takes_any_field_name():
    cls = nestsave.record("Layer", ["σ²", "0", "class", "_fields", "cls", "ϵ", "count"])
    layer = cls(1, 2, 3, 4, cls=5, ϵ=6, count=7)
    assert (getattr(layer, "σ²"), layer["0"], layer[2], layer["_fields"], layer.cls, layer.ϵ) == (1, 2, 3, 4, 5, 6)
    assert layer._replace(count=8).count == 8
    assert_same(pickle.loads(pickle.dumps(layer)), layer)
    assert_same(copy.deepcopy(layer), layer)
    for arguments in ([1], range(8)):
        with pytest.raises(TypeError, match="Layer"):
            cls(*arguments)
    with pytest.raises(ValueError, match="repeat"):
        nestsave.record("R", "a a")


def test_record_loads_as_itself_in_another_process(path):
    nestsave.save(path, nestsave.record("R", "a, b")(1, 2))
    run("import nestsave, sys; assert type(nestsave.load(sys.argv[1])) is nestsave.record('R', ['a', 'b'])", path)


class Scaler:
    def __init__(self, scale):
        self.scale = scale


def test_registered_class_uses_its_functions_and_waits_for_them(again, path):
    nestsave.register(Scaler, to_state=lambda s: {"scale": s.scale}, from_state=lambda s: Scaler(**s), name="scaler")
    run(
        """
        import nestsave, sys
        class Moved: pass
        nestsave.register(Moved, to_state=lambda s: {"scale": 2}, from_state=print, name="scaler")
        nestsave.save(sys.argv[1], [Moved()])
        """,
        path,
    )
    run("import nestsave as n, sys; s = n.load(sys.argv[1]); assert s == [{'scale': 2}]; n.save(sys.argv[1], s)", path)
    assert nestsave.load(path)[0].scale == 2
    assert_same(again(Scaler(np.ones(2))).scale, np.ones(2))
    with pytest.raises(ValueError, match="already registered"):
        nestsave.register(Derived, to_state=vars, from_state=dict, name="scaler")


def test_error_in_a_registered_function_names_the_path(path):
    class Broken:
        pass

    nestsave.register(Broken, to_state=lambda _: 0, from_state=lambda zero: 1 / zero)
    nestsave.save(path, {"a": [Broken()]})
    with pytest.raises(ZeroDivisionError, match="a/0"):
        nestsave.load(path)


def test_hugging_face_config_and_output(again):
    import torch
    import transformers
    from transformers.modeling_outputs import CausalLMOutput

    config = transformers.GPT2Config(n_layer=2, custom="kept", dtype=torch.bfloat16)
    loaded, output = again([config, CausalLMOutput(logits=torch.ones(2))])
    assert (type(loaded), vars(loaded)) == (type(config), vars(config))
    assert type(output) is CausalLMOutput
    assert output.logits is output["logits"] is output[0]
    assert output.loss is None


def test_named_tuples_from_c_keep_their_fields(again):
    import torch

    assert again(torch.tensor([1, 3]).max(0)).indices == 1


def test_generation_config(again):
    from transformers import GenerationConfig

    assert again(GenerationConfig(max_length=7)) == GenerationConfig(max_length=7)


def test_stand_in_for_a_subclass_can_be_pickled(again):
    loaded = again(type("Gone", (dict,), {})(a=1))
    assert_same(pickle.loads(pickle.dumps(loaded)), loaded)


@dataclasses.dataclass(eq=False)
class Spy:
    def _called(self, *_, **__):
        raise SystemExit("a load called a method of a class that the file chose")

    __eq__ = __array__ = __or__ = _called


def test_a_class_in_an_odd_place_is_not_called(path, monkeypatch):
    def retyped(kind):
        return lambda schema: schema[[entry[1] for entry in schema].index("record")].__setitem__(slice(3), kind)

    masked = nestsave.record("R", "data mask fill_value hard_mask")(np.ones(2), None, Spy(), False)
    nestsave.save(path, masked)
    forge(path, schema=retyped(["record", "masked", ""]))
    assert type(nestsave.load(path).fill_value) is Spy

    nestsave.save(path, nestsave.record("R", "value default_factory")({}, Spy()))
    forge(path, schema=retyped(["box", "defaultdict", ""]))
    with pytest.raises(nestsave.CorruptFileError, match="factory"):
        nestsave.load(path)

    nestsave.save(path, nestsave.ravel([Spy()])[1])
    monkeypatch.setattr(Spy, "state_dict", Spy._called, raising=False)
    assert type(nestsave.load(path)) is nestsave.Axes
