"""What fuzzing found in the readers of our own tables."""

import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner
from support import forge

import nestsave
from nestsave.cli import main


def set_payload(path, payload, node=-1):
    forge(path, nodes=lambda nodes: nodes["state"][1].__setitem__(node, payload))


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.parametrize("value, payload", [(1j, [1, 2, 3]), (np.float32(1), 5), (np.float32(1), ["(9,)f4", b""])])
def test_an_invalid_number_is_refused_by_diff_and_by_exports(path, tmp_path, value, payload):
    for name in (path, good := tmp_path / "good.nest"):
        nestsave.save(name, [value])
    set_payload(path, payload)
    assert "state.nest: a value in /nodes is invalid" in command("diff", good, path).stderr
    with pytest.raises(nestsave.CorruptFileError, match="invalid"):
        nestsave.convert(path, tmp_path / "out.npz")


def test_diff_compares_a_value_of_an_unknown_kind_whatever_its_name(path):
    nestsave.save(path, [1j])
    forge(path, schema=lambda schema: [entry.__setitem__(1, "new") for entry in schema if "complex" in entry[2]])
    assert command("diff", path, path).exit_code == 0


def test_a_set_whose_members_are_no_array_is_refused_when_shown(path):
    nestsave.save(path, [{1}])
    set_payload(path, 5)
    with nestsave.open(path) as file, pytest.raises(nestsave.CorruptFileError, match="invalid"):
        repr(file)


def test_a_count_in_place_of_a_numpy_scalars_bytes_allocates_nothing(path):
    nestsave.save(path, [np.float32(1)])
    set_payload(path, ["float32", 1 << 27])
    tracemalloc.start()
    try:
        with pytest.raises(nestsave.CorruptFileError, match="invalid"):
            nestsave.load(path)
        assert tracemalloc.get_traced_memory()[1] < 1 << 26
    finally:
        tracemalloc.stop()


def test_empty_metadata_of_a_negative_type_is_refused(path):
    nestsave.save(path, [])
    forge(path, nodes=lambda nodes: nodes["metadata"][0].__setitem__(0, -1))
    with pytest.raises(nestsave.CorruptFileError, match="/nodes"):
        nestsave.open(path)


def test_saved_axes_with_an_invalid_part_are_refused(path):
    nestsave.save(path, axes := nestsave.ravel({"w": np.ones(3)})[1])
    forge(path, nodes=lambda nodes: nodes["state"][1].__setitem__(nodes["state"][1].index(0), "start"))
    for like in (None, axes):
        with pytest.raises(nestsave.CorruptFileError, match="Axes"):
            nestsave.load(path, like=like).unravel(np.ones(3))


@pytest.mark.parametrize("value", [nestsave.record("dict", "a")([1]), [1 << 20_000]], ids=["named dict", "huge int"])
def test_a_report_can_describe_any_saved_value(path, value):
    nestsave.save(path, {"w": value})
    assert list(nestsave.compare(path, {"w": np.ma.ones(1)}).mismatched) == ["w"]


def test_an_object_array_whose_shape_is_no_tuple_is_refused_by_compare(path):
    def swap(schema):
        for entry in schema:
            entry[:] = ["value", "code", "", [], []] if entry[:2] == ["sequence", "tuple"] else entry

    nestsave.save(path, [array := np.array(None, object)])
    forge(path, schema=swap, nodes=lambda nodes: nodes["state"][1].__setitem__(-3, "text"))
    with pytest.raises(nestsave.CorruptFileError, match="the array at 0"):
        nestsave.compare(path, [array])
