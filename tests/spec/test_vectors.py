"""The set of vectors, and the tool that makes it."""

import json
import re
import shutil

import pytest
from spec.listed import FACTS, FOLDER, VALID, twin
from support import blocks

from tools.vectors.__main__ import main


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(FOLDER, tmp_path / "vectors")


def contents(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.glob("*/**/*") if path.is_file()}


def unlist(folder, stem):
    manifest = json.loads((folder / "manifest.json").read_bytes())
    kept = {
        table: {path: row for path, row in rows.items() if not path.startswith(stem + ".")}
        for table, rows in manifest.items()
    }
    (folder / "manifest.json").write_text(json.dumps(kept))


def test_no_vector_has_changed_and_each_recipe_is_made(capsys):
    assert main(["--check"]) == 0, capsys.readouterr().err


def test_the_tool_makes_what_is_missing_and_touches_nothing_else(copy):
    stems = ("valid/keys", "valid/numbers", "invalid/magic")
    for stem in stems:
        unlist(copy, stem)
        for path in copy.glob(f"{stem}.*"):
            path.unlink()
    before = contents(copy)
    assert main(["--vectors", str(copy), "--check"]) == 1 and contents(copy) == before
    assert main(["--vectors", str(copy)]) == 0 and contents(copy).items() > before.items()
    for name in ("valid/keys.nest", "valid/keys.json", "valid/numbers.json", "invalid/magic.nest"):
        assert (copy / name).read_bytes() == (FOLDER / name).read_bytes()


def test_a_changed_lost_or_unlisted_file_fails_and_is_left_alone(copy, capsys):
    (copy / "valid/keys.json").write_text("{}")
    (copy / "invalid/magic.nest").rename(copy / "invalid/other.nest")
    before = contents(copy)
    assert main(["--vectors", str(copy)]) == 1 and contents(copy) == before
    assert [line.partition(";")[0] for line in capsys.readouterr().err.splitlines()] == [
        "invalid/magic.nest is gone",
        "valid/keys.json has changed",
        "invalid/other.nest is not in the manifest",
    ]


def test_a_recipe_does_not_overwrite_an_unlisted_file(copy):
    unlist(copy, "valid/keys")
    (copy / "valid/keys.json").write_text("{}")
    before = contents(copy)
    with pytest.raises(SystemExit, match="other contents"):
        main(["--vectors", str(copy)])
    assert contents(copy) == before


def test_the_readme_shows_the_twin_of_the_example():
    shown = re.search(r"```json\n(.*?)```", (FOLDER / "README.md").read_text(), re.DOTALL)[1]
    assert json.loads(shown) == twin("valid/example.nest")


def test_the_library_wrote_each_sort_of_block():
    chunks = blocks(FOLDER / "valid/zstd-chunks.nest")
    assert {block.shuffle for block in chunks if block.codec} == {0, 2, 4, 8, 16}
    assert {block.codec for block in chunks if block.padded > block.length} == {0, 1}
    assert 1 < len(blocks(FOLDER / "valid/pools.nest")) < 300
    assert len({block.file for block in blocks(FOLDER / "valid/history/step-00000003.nest")} - {0}) > 1
    assert FACTS["valid/sharded/root.nest"]["features"] == ["data-files", "pieces"]


def test_twins_nest_within_what_json_parsers_take_by_default():
    level, depth = [twin(name) for name in VALID], 0
    while level := [part for part in level if isinstance(part, list | dict)]:
        level, depth = [inner for part in level for inner in (part.values() if type(part) is dict else part)], depth + 1
    assert depth <= 64
