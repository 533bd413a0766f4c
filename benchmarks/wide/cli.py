"""Rows for the command line. Each time is a whole process's, and so is each peak of memory."""

import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import benchmarks
from benchmarks.harness import OURS, remove
from benchmarks.wide.case import Case
from benchmarks.wide.race import Contender, Finished
from benchmarks.wide.whole import SAFETENSORS, converted_equals

_SCRIPT = "baseline: a safetensors script"
# `python -m`, with the peak printed at exit. The peak that `wait4` reports would include this process's own.
_LAUNCH = """
import atexit, runpy, sys
atexit.register(lambda: print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0], file=sys.stderr))
runpy.run_module(sys.argv.pop(1), run_name="__main__", alter_sys=True)
"""


def _run(*arguments: object, status: int = 0) -> Finished:
    command = [sys.executable, "-c", _LAUNCH, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, cwd=Path(benchmarks.__path__[0]).parent)
    if result.returncode != status:
        raise RuntimeError(f"{arguments} exited with {result.returncode}: {result.stderr}")
    return Finished(result.stdout, int(result.stderr.split()[-1]) * 1024)


def _ours(*arguments: object, status: int = 0) -> Any:
    return functools.partial(_run, OURS, *arguments, status=status)


def _script(*arguments: object) -> Any:
    return functools.partial(_run, "benchmarks.wide.scripts", *arguments)


def _says(text: str) -> Any:
    return lambda finished: text in finished.output


def _with_digest(case: Case, name: str) -> str:
    return f"{case.file(name)}={case.digest(name)}"


def inspect(case: Case) -> list[Contender]:
    ours, theirs = case.file(OURS), case.file(SAFETENSORS)
    return [
        Contender(OURS, _ours("inspect", ours), check=_says(f"{len(case.state):,} tensors"), path=ours),
        Contender(_SCRIPT, _script("inspect", theirs), check=_says(max(case.state)), path=theirs),
    ]


def stats(case: Case) -> list[Contender]:
    ours, theirs, check = case.file(OURS), case.file(SAFETENSORS), _says(max(case.state))
    verified = _script("stats", _with_digest(case, SAFETENSORS))
    return [
        Contender(OURS, _ours("inspect", ours, "--stats"), check=check, path=ours),
        Contender(_SCRIPT, _script("stats", theirs), verified, check=check, path=theirs),
    ]


def diff(case: Case) -> list[Contender]:
    """Against a copy in which every tenth tensor has changed."""
    changed = {name: case.state[name] + 1 for name in list(case.state)[1::10]}
    other = Case(lambda: case.state | changed, "python", (), case.output(" changed"))
    other.directory.mkdir(exist_ok=True)
    check = _says(max(changed))
    plain = _script("diff", case.file(SAFETENSORS), other.file(SAFETENSORS))
    verified = _script("diff", _with_digest(case, SAFETENSORS), _with_digest(other, SAFETENSORS))
    return [
        Contender(OURS, _ours("diff", case.file(OURS), other.file(OURS), status=1), check=check, path=case.file(OURS)),
        Contender(_SCRIPT, plain, verified, check=check, path=case.file(SAFETENSORS)),
    ]


def verify(case: Case) -> list[Contender]:
    path, script = case.file(OURS), _script("verify", _with_digest(case, OURS))
    return [
        Contender(OURS, _ours("verify", path), check=_says("ok"), path=path),
        Contender("baseline: a script that hashes the file", script, check=_says("ok"), path=path),
    ]


def convert(source: str, suffix: str, case: Case) -> list[Contender]:
    def contender(name: str, suffix: str, *actions: Any) -> Contender:
        path = case.output(suffix)
        return Contender(
            name, *actions, before=lambda: remove(path), check=lambda _: converted_equals(case, suffix), path=path
        )

    files = case.file(SAFETENSORS), case.output(".safetensors")
    return [
        contender(OURS, suffix, _ours("convert", case.file(source), case.output(suffix))),
        contender(_SCRIPT, ".safetensors", _script("convert", *files), _script("convert_safely", *files)),
    ]
