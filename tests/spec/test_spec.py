import re

import numpy as np
from spec.listed import FACTS, VALID, twin
from support import ROOT, assert_same

import nestsave
from nestsave import limits
from nestsave.tensors import dtypes
from nestsave.tree import values

FORMAT, REGISTRY, EXAMPLE = ((ROOT / "spec" / name).read_text() for name in ("format.md", "python.md", "example.md"))


def section(text, title):
    return re.search(rf"^## (\d+\. )?{title}\n(.*?)(?=^## |\Z)", text, re.DOTALL | re.MULTILINE)[2]


def rows(text):
    lines = [line for line in text.splitlines() if line.startswith("| ")]
    return [[cell.strip() for cell in line.strip("|").split(" | ")] for line in lines]


def names_in(cell):
    return re.findall("`([^`]+)`", cell)


def test_the_example_explains_each_byte_of_its_file():
    data = b""
    for line in "".join(re.findall(r"```bytes\n(.*?)```", EXAMPLE, re.DOTALL)).splitlines():
        offset, digits = re.match(r" *(\d+)  ((?:[0-9a-f]{2} ?)+)", line).groups()
        assert int(offset) == len(data), line
        data += bytes.fromhex(digits) + bytes(sum(map(int, re.findall(r"(\d+) more zeros", line))))
    path = ROOT / "spec/vectors/valid/example.nest"
    assert data == path.read_bytes()
    assert_same(nestsave.load(path), nestsave.record("Layer", "w step")(np.array([[1, 2], [3, -1]], np.int16), 7))


def test_the_stated_limits_are_those_of_the_code():
    stated = [int(limit.replace(",", "")) for _, limit in rows(section(FORMAT, "Limits"))[2:]]
    assert stated == [value for name, value in vars(limits).items() if name.isupper()]


def test_the_named_dtypes_and_their_sizes_are_those_of_the_code():
    stated = {}
    for names, sizes, *_ in rows(section(FORMAT, "Dtypes"))[2:]:
        if names[1].isalpha():
            stated |= dict(zip(names_in(names), list(map(int, sizes.split(","))) * len(names)))
    assert stated == {name: dtype.itemsize for name, dtype in dtypes._NAMED.items()}


def test_the_registry_has_each_builtin_value():
    stated = {name for row in rows(REGISTRY) if "." in row[0] for name in names_in(row[0])}
    assert stated == values._CODECS.keys()


def test_the_registry_has_each_kind_that_the_code_makes():
    source = "".join(path.read_text() for path in (ROOT / "nestsave").rglob("*.py"))
    made = {(core.lower(), kind) for core, kind in re.findall(r'\bType\(([A-Z]+), "(\w+)"', source)}
    table = rows(REGISTRY) + rows(section(FORMAT, "Schema"))
    stated = {(row[0].strip("`"), kind) for row in table for kind in names_in(row[1])}
    never_written = {("value", "refused"), ("value", "unreadable")}
    assert made - stated == never_written


def test_the_vectors_have_each_kind_and_builtin():
    types = {tuple(node[:3]) for name in VALID for node in twin(name)["state"]}
    table = [(row[0].strip("`"), row[1]) for row in rows(REGISTRY) + rows(section(FORMAT, "Schema")) if len(row) > 2]
    cores = {core for core, _ in table} - {"Core", "---"}
    stated = {(core, kind) for core, kinds in table if core in cores for kind in names_in(kinds)}
    assert len(cores) == 6 and stated - {entry[:2] for entry in types} == set()
    builtins = {name for row in rows(REGISTRY) if "." in row[0] for name in names_in(row[0])}
    assert builtins == {name for _, kind, name in types if kind == "builtin"}
    for _, kind, names, _ in rows(section(REGISTRY, "Tensors"))[2:]:
        found = {re.sub(":.*", ":", name) for core, own, name in types if (core, f"`{own}`") == ("tensor", kind)}
        assert found - {""} == set(names_in(names))


def test_the_vectors_have_each_dtype_and_unit():
    found, text = {tensor["dtype"] for tensor in twin("valid/dtypes.nest")["tensors"]}, section(FORMAT, "Dtypes")
    for names, *_ in rows(text)[2:]:
        for name in names_in(re.sub(r"`\*n\*", "N`", names).replace("`*unit*`", "N")):
            pattern = re.escape(name.replace("\\", "")).replace("N", r"\w+")
            assert any(re.fullmatch(pattern, dtype) for dtype in found), name
    units = names_in(re.search(r"then one of\s(.*?)\. ", text, re.DOTALL)[1])
    assert units and {f"<M8[{unit}]" for unit in units} <= found


def test_the_vectors_have_each_feature():
    stated = {row[0].strip("`") for row in rows(section(FORMAT, "Features"))[2:]}
    assert stated == {feature for name in VALID for feature in FACTS[name]["features"]}
