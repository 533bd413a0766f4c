import json
import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from click.testing import CliRunner
from support import blocks, flip, run, weights

import nestsave
from nestsave.cli import main
from tools.resnet import resnet


def inspect(*arguments):
    return CliRunner().invoke(main, ["inspect", *map(str, arguments)], catch_exceptions=False)


def test_resnet_152_fits_a_screen(path):
    nestsave.save(path, resnet(width=4), metadata={"epoch": 90})
    output = inspect(path).stdout
    assert len(output.splitlines()) <= 55
    for expected in ("777 tensors", "×35", "epoch: 90", "float32", "Conv", "BatchNorm", "(3, 3, 16, 16)", "█"):
        assert expected in output
    assert inspect(path, "--all").stdout.count("σ²") == 155
    assert "Parallel" not in inspect(path, "--depth", 2).stdout
    assert "5 tensors" in inspect(path, "layers/0/layers/0").stdout


def test_dotted_names_fold_and_differences_show(path):
    state = {f"h.{n}.{name}": weights(2, 3) for n in range(12) for name in ("weight", "bias")}
    nestsave.save(path, state | {"head": state["h.0.weight"], "cfg": [{"i": n, "w": weights(1)} for n in range(3)]})
    output = inspect(path).stdout
    assert "h.{0..11}.weight ×12" in output
    assert "= h.0.weight" in output
    assert "(varies)" in output


def test_json(path):
    state = {"a": [weights(2, 3)], "nan": float("nan"), "n": 3}
    nestsave.save(path, state | {"tie": state["a"][0]}, metadata={"loss": np.float32(0.5), "tags": ["x"]})
    facts = json.loads(inspect(path, "--json").stdout, parse_constant=pytest.fail)
    assert (facts["tensors"], facts["parameters"], facts["bytes"], facts["dtypes"]) == (1, 6, 24, {"float32": 6})
    assert facts["metadata"] == {"loss": 0.5, "tags": ["x"]}
    tree = {entry["path"]: entry for entry in facts["tree"]}
    assert (tree["a/0"]["shape"], tree["n"]["value"], tree["tie"]["tied_to"]) == ([2, 3], 3, "a/0")
    assert [entry["path"] for entry in json.loads(inspect(path, "a", "--json").stdout)["tree"]] == ["a", "a/0"]


def test_reads_no_tensor_and_imports_no_framework(path):
    nestsave.save(path, {"w": torch.ones(9), torch.float16: torch.Generator()})
    flip(path, blocks(path)[0].offset)
    code = """
        import sys, nestsave
        assert not {"h5py", "rich", "click"} & set(sys.modules)
        from nestsave.cli import main
        main(["inspect", sys.argv[1]], standalone_mode=False)
        assert not {"torch", "jax", "h5py"} & set(sys.modules)
    """
    assert "float32 (9,)" in run(code, path).stdout


@pytest.mark.parametrize("options", [[], ["--all"], ["--json"]])
def test_hostile_text_stays_text(path, options):
    evil = "\x1b[2J[bold]\n\u202e\ud800"
    state = {evil: nestsave.record(evil, [evil])(evil), 10**5000: 10**5000, "s": np.zeros(1, [("\x1b", "i4")])}
    nestsave.save(path, state, metadata={evil: evil})
    output = inspect(path, *options).stdout
    assert "[bold]" in output
    assert output.replace("\n", "").isprintable()


def test_errors_are_one_line_on_stderr(path):
    nestsave.save(path, {"layers": 1})
    for arguments, message in (((path, "layer"), "did you mean layers"), (("absent",), "absent: No such file")):
        result = inspect(*arguments)
        assert (result.exit_code, result.stdout, result.stderr.count("\n")) == (1, "", 1)
        assert message in result.stderr


def test_closed_pipe_and_ascii_terminal(path):
    nestsave.save(path, resnet(width=1))
    command = f"'{sys.executable}' -m nestsave inspect '{path}' --all | head -40"
    result = subprocess.run(command, shell=True, capture_output=True, env=os.environ | {"PYTHONIOENCODING": "ascii"})
    assert (result.stderr, result.stdout.count(b"\n")) == (b"", 40)
    assert b"\\u03c3" in result.stdout
