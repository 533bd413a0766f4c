import os
import pty
import shlex
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from support import ROOT, blocks, flip, weights

import nestsave

SAMPLES = ROOT / "tests/formats/samples"


@pytest.mark.parametrize("command", [[], ["inspect"], ["convert"], ["diff"], ["verify"]])
def test_help_has_examples_and_each_command_has_a_version(command, cli):
    assert f"Examples:\n    nestsave {''.join(command)}" in cli(*command, "--help").stdout
    assert cli(*command, "--version").stdout.startswith("nestsave 0.")


def test_convert_takes_every_option_and_overwrites_only_by_force(cli):
    np.savez("in.npz", **{"m.a.w": weights(900), "m.b": weights(1), "other": weights(1)})
    Path("out.nest").write_text("mine")
    refused = cli("convert", "in.npz", "out.nest")
    assert (refused.exit_code, Path("out.nest").read_text()) == (1, "mine")
    assert "out.nest: it already exists; pass --force" in refused.stderr
    options = "--nest --at m --select a --rename a x --rename w y --compression zstd --level 3 --chunk-bytes 2048"
    result = cli("convert", "in.npz", "out.nest", *options.split(), "--metadata", "k=a=b", "--force", "--json")
    assert (result.facts["source_format"], result.facts["parameters"]) == ("NumPy .npz", 900)
    with nestsave.open("out.nest") as file:
        assert (file.paths(), file.metadata, len(blocks("out.nest"))) == (["x/y"], {"k": "a=b"}, 2)
    assert "Warning: out.npz: " in cli("convert", "out.nest", "out.npz").stderr
    Path("m-00001-of-00001.safetensors").touch()
    assert "--force" in cli("convert", "in.npz", "m.safetensors.index.json").stderr
    assert "--level needs --compression" in cli("convert", "in.npz", "x.nest", "--level", 3).stderr


@pytest.mark.parametrize("name, at, count", [("resnet18", "model_state", 102), ("lux", "st", 2)])
def test_a_refusal_gives_flags_that_work(name, at, count, cli):
    command = ["convert", SAMPLES / f"{name}.jld2", "out.safetensors", "--at", at, "--force"]
    for hint in cli(*command).stderr.rpartition(" out with ")[2].rstrip(".\n").split(", or "):
        assert f": {count} tensors" in cli(*command, *shlex.split(hint)).stdout


def test_verify_lists_each_damaged_tensor_of_each_file(cli):
    for name in ("good", "bad"):
        nestsave.save(name, {f"t{n}": weights(9) for n in range(9)})
    for block in blocks("bad")[2:]:
        flip("bad", block.offset)
    damaged = [f"t{n}" for n in range(2, 9)]
    assert (cli("verify", "good").exit_code, cli("verify", "good").stdout) == (0, "good: ok\n")
    result = cli("verify", "bad", "absent", "good")
    assert (result.exit_code, result.stdout.split()[9:16]) == (1, damaged)
    assert result.stdout.endswith("absent: FAILED, No such file or directory\ngood: ok\n")
    facts = cli("verify", "bad", "good", "--json").facts
    assert [(each["ok"], each["damaged"]) for each in facts["files"]] == [(False, damaged), (True, [])]


def test_inspect_takes_other_formats(cli):
    assert "777 tensors" in cli("inspect", SAMPLES / "resnet152.jld2").stdout
    np.savez("in.npz", **{"a.w": weights(2), "odd": np.array(None)})
    assert "cannot read odd" in cli("inspect", "in.npz").stdout
    facts = cli("inspect", "in.npz", "a", "--nest", "--json").facts
    assert (facts["format"], [entry["path"] for entry in facts["tree"]]) == ("NumPy .npz", ["a", "a/w"])


def test_stats_agree_with_numpy(cli):
    state = {
        "big": weights(900, 700),
        "half": weights(99, dtype=ml_dtypes.bfloat16),
        "ints": np.arange(-50, 51, dtype="i1"),
    }
    state |= {
        "bad": np.array([1, np.nan, np.inf, -np.inf, 3], "f2"),
        "eighth": np.arange(4).astype(ml_dtypes.float8_e5m2),
    }
    odd = {"text": np.array(["a"]), "empty": np.ones(0), "one": np.array(True), "c": np.array([3 + 4j])}
    odd |= {"huge": np.array([-1.7e308, 1.7e308, 1.7e308]), "long": np.array([2**63 + 1, 2**64 - 1], "u8")}
    nestsave.save("in.nest", state | odd, compression="zstd")
    found = {
        entry["path"]: entry.get("stats") for entry in cli("inspect", "in.nest", "--stats", "--json").facts["tree"]
    }
    for name, array in state.items():
        values = array.astype(float)[np.isfinite(array.astype(float))]
        assert (found[name]["min"], found[name]["max"]) == (values.min(), values.max())
        assert found[name]["mean"] == pytest.approx(values.mean())
        assert np.abs(found[name]["histogram"] - np.histogram(values, 10)[0]).max() <= (name == "big")
    assert (found["bad"]["nan"], found["bad"]["inf"], found["text"], found["empty"]["min"]) == (1, 2, None, None)
    assert (found["one"]["mean"], found["c"]["max"], found["long"]["min"]) == (1, 5, 2**63 + 1)
    assert found["huge"]["mean"] == pytest.approx(1.7e308 / 3)
    output = cli("inspect", "in.nest", "--stats").stdout
    assert "1 NaN 2 inf" in output
    assert output.endswith("NaN or infinity in 1 tensor: bad\n")


def on_terminal(*arguments, **environment):
    ours, theirs = pty.openpty()
    environment = {"PYTHONPATH": str(ROOT), "COLUMNS": "80", "PYTHONIOENCODING": "utf-8"} | environment
    with subprocess.Popen([sys.executable, "-m", "nestsave", *arguments], stdout=theirs, env=environment):
        os.close(theirs)
        output = b""
        with suppress(OSError):  # how Linux reports the end
            while data := os.read(ours, 65536):
                output += data
    os.close(ours)
    return output.decode()


@pytest.mark.parametrize("arguments", [["inspect", "a"], ["inspect", "a", "--stats"], ["diff", "a", "b"]])
def test_output_fits_a_terminal_and_obeys_no_color(arguments, cli):
    for seed, name in enumerate("ab"):
        nestsave.save(name, {"long name " * 12: {"\x1b[2Jweight": weights(30, 40, seed=seed)}})
    assert "\x1b[" in on_terminal(*arguments)
    output = on_terminal(*arguments, NO_COLOR="1")
    assert "\x1b" not in output
    assert 60 < max(map(len, output.splitlines())) <= 80
