import errno
import json

import pytest
from click.testing import CliRunner
from support import assert_same, weights

import nestsave
from nestsave.cli import main

STATE = {f"w{n}": weights(100, 1000, seed=n) for n in range(3)}


@pytest.fixture
def cli(s3):
    def invoke(*arguments, status=0):
        flags = [f"--storage-option=s3.{name}={value}" for name, value in s3.options.items()]
        result = CliRunner().invoke(main, [*map(str, arguments), *flags], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return json.loads(result.stdout) if "--json" in arguments else result.output

    return invoke


def test_the_commands_take_urls(s3, cli, path, compression):
    nestsave.save(path, STATE)
    cli("convert", path, s3.url(), *(["--compression", compression] if compression else []))
    assert "already exists" in cli("convert", path, s3.url(), status=1)
    with s3.requests() as seen:
        assert cli("inspect", s3.url(), "--json")["file"] == s3.url()
    assert len(seen) <= 4 and sum(request.sent for request in seen) < 50_000
    assert "All values are finite" in cli("inspect", s3.url(), "--stats")
    assert cli("verify", s3.url()) == f"{s3.url()}: ok\n"
    assert cli("diff", path, s3.url(), "--json")["equal"]
    nestsave.save(path, STATE | {"w1": STATE["w2"]})
    assert [entry["path"] for entry in cli("diff", s3.url(), path, "--json", status=1)["changed"]] == ["w1"]
    assert cli("inspect", s3.url("no"), status=1).startswith(f"Error: {s3.url('no')}: No such file")


def test_inspect_lists_a_history(s3, cli):
    nestsave.History(s3.url("run"), **s3.given).save(4, STATE, {"loss": 0.5})
    (step,) = cli("inspect", s3.url("run"), "--json")["steps"]
    assert (step["path"], step["metrics"]) == (s3.url("run/step-00000004.nest"), {"loss": 0.5})


@pytest.mark.parametrize("ending", [".nest", ".safetensors", ".npz", ".h5", ".pt"])
def test_convert_to_and_from_a_store(s3, path, ending):
    nestsave.save(s3.url(), STATE, chunk_bytes=10_000, **s3.given)
    nestsave.convert(s3.url(), s3.url(f"copy{ending}"), **s3.given)
    nestsave.convert(s3.url(f"copy{ending}"), path, **s3.given)
    assert_same(nestsave.load(path, to="numpy"), STATE)


def test_a_folder_of_safetensors_shards(s3, cli, path):
    nestsave.save(path, STATE)
    index = s3.url("hub/model.safetensors.index.json")
    cli("convert", path, index, "--shard-bytes", 500_000)
    assert len(s3.keys()) == 4
    assert cli("diff", path, s3.url("hub"), "--json")["equal"]
    s3.other.rm_file(s3.url("hub/model-00002-of-00003.safetensors"))
    assert "w1 (in its shard model-00002" in cli("convert", index, path, "--force", status=1)
    s3.other.rm_file(index)
    assert "00001-of-00003.safetensors: it already exists" in cli("convert", path, index, status=1)


def test_a_download_never_mixes_two_versions(s3, path):
    nestsave.save(path, STATE)
    nestsave.convert(path, url := s3.url("a.npz"), **s3.given)

    def replace(request):
        if request.method == "GET" and request.path.endswith(".npz") and not request.range:
            s3.other.pipe_file(url, b"new")

    s3.server.before = replace
    with pytest.raises(OSError, match="replaced while it was being read") as caught:
        nestsave.convert(url, path, **s3.given)
    assert caught.value.errno == errno.ESTALE


def test_no_output_shows_a_token(cli, web, path, tmp_path):
    nestsave.save(path, STATE)
    url, out = f"{web}/{path.name}?token=right-token", tmp_path / "out.npz"
    for command in (("inspect", url), ("verify", url), ("convert", url, out, "-f"), ("diff", url, url)):
        assert "-token" not in cli(*command) + str(cli(*command, "--json"))
    assert cli("diff", url, url.replace(path.name, out.name), "--json")["equal"]
    assert "-token" not in cli("verify", url.replace("right", "wrong"), status=1)


def test_storage_options_are_nested_and_typed(cli):
    flags = ["anon=true", "a.port=22", "a.password=1234", 'b={"c": [1]}', "d=x=y"]
    parsed = main.commands["inspect"].make_context("inspect", ["file", *(f"--storage-option={flag}" for flag in flags)])
    expected = {"anon": True, "a": {"port": 22, "password": "1234"}, "b": {"c": [1]}, "d": "x=y"}
    assert parsed.params["storage_options"] == expected
    refusal = cli("inspect", "file", "--storage-option", "hunter2", status=2)
    assert "KEY=VALUE" in refusal and "hunter2" not in refusal
