import ast
import json
import re
import shutil
import sys
import traceback
from pathlib import Path

import pytest
import strategies
from hypothesis import given, settings
from spec.listed import FACTS, FOLDER, INVALID, VALID, twin

import nestsave
from tools import conformance, reference_reader
from tools.reference_reader import Refused, read
from tools.vectors import view
from tools.vectors.drafts import Draft, block, data_file, plain

SOURCE = ast.parse(Path(reference_reader.__file__).read_text())


def refusal(name):
    with pytest.raises(Refused) as caught:
        read(FOLDER / name)
    return caught.value


def test_it_imports_only_what_another_implementation_would_have():
    imports = [node for node in ast.walk(SOURCE) if isinstance(node, ast.Import | ast.ImportFrom)]
    modules = {getattr(node, "module", alias.name) for node in imports for alias in node.names}
    assert modules - sys.stdlib_module_names == {"msgpack", "xxhash", "zstandard"}


@pytest.mark.parametrize("name", VALID)
def test_it_gives_the_twin_of_a_valid_vector(name):
    assert conformance.difference(read(FOLDER / name), twin(name)) is None


@pytest.mark.parametrize("name", INVALID)
def test_it_refuses_an_invalid_vector_for_no_accidental_reason(name):
    rule, facts = str(refusal(name)), FACTS[name]
    assert rule.startswith("limit") == (facts["section"] == 13)
    assert not re.search("(checksum|digest) is wrong", rule) or re.search(
        "checksum|digest|damaged|changed", facts["reason"]
    )


def test_each_rule_is_the_first_that_some_vector_breaks():
    reached = {
        frame.lineno
        for name in INVALID
        for frame in traceback.extract_tb(refusal(name).__traceback__)
        if frame.filename == reference_reader.__file__
    }
    rules = [node for node in ast.walk(SOURCE) if isinstance(node, ast.Call) and getattr(node.func, "id", "") == "need"]
    assert {ast.literal_eval(rule.args[1]) for rule in rules if rule.lineno not in reached} == {
        "limit: bytes in a table",
        "limit: entries in an array",
        "limit: depth",
        "limit: nesting of MessagePack values",
    }


@pytest.mark.parametrize(("reader", "error"), [(read, Refused), (nestsave.verify, nestsave.CorruptFileError)])
class TestRulesThatNoVectorCanHold:
    def test_a_root_may_be_a_link_but_a_data_file_may_not(self, reader, error, tmp_path):
        folder = shutil.copytree(FOLDER / "valid/data-files", tmp_path / "copy")
        (tmp_path / "link.nest").symlink_to(folder / "root.nest")
        reader(tmp_path / "link.nest")
        (folder / "two.bin").symlink_to((folder / "two.bin").rename(folder / "moved"))
        with pytest.raises(error, match=r"two\.bin"):
            reader(folder / "root.nest")

    @pytest.mark.parametrize("name", ["a:b", "a\\b", "\udc80"], ids=ascii)
    def test_an_illegal_name_is_refused_though_the_file_is_there(self, reader, error, name, path):
        (path.parent / name).write_bytes(data := Draft([plain(None)], blocks=[block(b"x")]).encode())
        path.write_bytes(Draft([plain(None)], files=[data_file(name, data)]).encode())
        with pytest.raises(error, match="plain"):
            reader(path)


@settings(max_examples=settings().max_examples // 2)
@given(state=strategies.trees, metadata=strategies.metadata, options=strategies.save_options)
def test_it_agrees_with_the_library(state, metadata, options, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "agreement.nest"
    nestsave.save(path, state, metadata=metadata, durable=False, **options)
    assert conformance.difference(read(path), json.loads(view.twin_and_features(path)[0])) is None
