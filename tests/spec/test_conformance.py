import subprocess
import sys

import pytest
from support import ROOT

from tools import conformance

READER = [sys.executable, str(ROOT / "tools/reference_reader.py")]
EXAMPLE, INVALID, ZSTD = "valid/example.nest", "invalid/magic.nest", "valid/zstd-widths.nest"
TWIN = "import sys; text = open(sys.argv[1].removesuffix('nest') + 'json').read(); "


@pytest.fixture
def report(capsys):
    """Runs some Python as the implementation, on one vector."""

    def run(code, vector, *options):
        status = conformance.main(["--only", vector, *options, "--", sys.executable, "-S", "-c", code])
        return status, capsys.readouterr().out

    return run


def test_the_reference_reader_passes_as_a_command(tmp_path):
    only = [f"--only={pattern}" for pattern in (EXAMPLE, "valid/plain-values*", "valid/sharded/*", "invalid/version-*")]
    command = [sys.executable, ROOT / "tools/conformance.py", *only, "--", *READER]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "5 passed, 0 failed, 0 skipped\n")


def test_a_crash_of_the_reference_reader_is_no_refusal(tmp_path):
    assert subprocess.run([*READER, tmp_path / "absent.nest"], capture_output=True).returncode == 1


@pytest.mark.parametrize(
    ("code", "vector", "problem"),
    [
        (TWIN + "print(text.replace('ffff', 'fffe'))", EXAMPLE, "tensors[0] is"),
        (TWIN + "print(text.replace('0]', 'false]'))", EXAMPLE, "state[1] is"),
        (TWIN + "print(text.replace('7]', '7], []'))", EXAMPLE, "state[3] is [], expected nothing"),
        ("print([])", EXAMPLE, "the output is not an object"),
        ("pass", EXAMPLE, "the output is not JSON"),
        ("raise SystemExit(65)", EXAMPLE, "refused a valid file"),
        (TWIN + "print(text); 1 / 0", EXAMPLE, "crashed with status 1: 'ZeroDivisionError"),
        ("pass", INVALID, "accepted, against section 2: The magic is wrong."),
        ("1 / 0", INVALID, "crashed with status 1"),
        ("import os; os.kill(os.getpid(), 9)", INVALID, "crashed with status -9"),
    ],
)
def test_a_wrong_implementation_fails(report, code, vector, problem):
    status, output = report(code, vector)
    assert status == 1 and output.startswith(f"FAIL {vector}: {problem}")
    assert output.endswith("0 passed, 1 failed, 0 skipped\n")


def test_an_implementation_that_hangs_fails(report):
    assert "no answer in 0.2 s" in report("import time; time.sleep(600)", INVALID, "--timeout=0.2")[1]


def test_a_lacking_feature_must_be_refused(report):
    assert report(TWIN + "print(text)", ZSTD)[0] == report("raise SystemExit(65)", ZSTD, "--without=zstd")[0] == 0
    assert "accepted, though it needs zstd" in report(TWIN + "print(text)", ZSTD, "--without=zstd")[1]


def test_a_lacking_check_is_skipped(report):
    result = report("raise SystemExit(65)", INVALID, "--only=invalid/rest-checksum.nest", "--without=verify")
    assert result == (0, "1 passed, 0 failed, 1 skipped\n")


@pytest.mark.parametrize("arguments", [["--only=nothing", "--", *READER], ["--only", EXAMPLE, "--", "./absent"]])
def test_a_run_that_checks_nothing_does_not_pass(arguments):
    with pytest.raises(SystemExit, match="2"):
        conformance.main(arguments)
