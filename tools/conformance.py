"""Check an implementation's command against the test vectors. It needs only the standard library.

The command gets a file as its last argument. It must print the file's JSON twin and exit with 0, or refuse the file by
exiting with 65. See spec/vectors/README.md.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fnmatch import fnmatchcase
from itertools import zip_longest
from pathlib import Path
from typing import Any

REFUSED = 65
FEATURES = ("zstd", "data-files", "pieces")
OPTIONAL_CHECKS = ("verify", "limit")


def difference(found: Any, twin: dict[str, Any]) -> str | None:
    """The first place where an output differs from a twin. Text is compared, since in Python `True == 1`."""
    if not isinstance(found, dict) or found.keys() != twin.keys() or not all(type(v) is list for v in found.values()):
        return "the output is not an object with the arrays state, metadata and tensors"
    for part in twin:
        lines = ([json.dumps(entry, sort_keys=True) for entry in side[part]] for side in (found, twin))
        for number, (given, expected) in enumerate(zip_longest(*lines, fillvalue="nothing")):
            if given != expected:
                return f"{part}[{number}] is {given[:200]}, expected {expected[:200]}"
    return None


def run(command: Sequence[str], timeout: float) -> tuple[int, bytes, bytes]:
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, start_new_session=True
    ) as process:
        try:
            output, errors = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            # The command may be a wrapper, such as `cargo run`, whose child would live on.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL) if os.name == "posix" else process.kill()
            raise
    return process.returncode, output, errors


def failure(
    command: Sequence[str], path: Path, facts: dict[str, Any], without: Collection[str], timeout: float
) -> str | None:
    """What the command does wrong with one vector, if anything."""
    try:
        status, output, errors = run([*command, str(path)], timeout)
    except subprocess.TimeoutExpired:
        return f"no answer in {timeout:g} s"
    said = "".join(errors.decode(errors="replace").strip().splitlines()[-1:])[:200]
    if status not in (0, REFUSED):
        return f"crashed with status {status}: {said!r}"
    if "reason" in facts:
        return None if status else f"accepted, against section {facts['section']}: {facts['reason']}"
    if lacking := [feature for feature in facts["features"] if feature in without]:
        return None if status else f"accepted, though it needs {' and '.join(lacking)}"
    if status:
        return f"refused a valid file: {said!r}"
    try:
        found = json.loads(output)
    except (ValueError, RecursionError) as error:
        return f"the output is not JSON: {error}"
    return difference(found, json.loads(path.with_suffix(".json").read_bytes()))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--without",
        action="append",
        default=[],
        choices=FEATURES + OPTIONAL_CHECKS,
        help="a feature or check that it lacks",
    )
    add("--only", action="append", metavar="PATTERN", help="run the vectors that match, such as 'valid/zstd*'")
    add("--timeout", type=float, default=30, metavar="SECONDS", help="for each file (default: 30)")
    add("--jobs", type=int, default=os.cpu_count(), help="how many files to run at once (default: one for each core)")
    add("--vectors", type=Path, default=Path(__file__).resolve().parents[1] / "spec/vectors", metavar="FOLDER")
    add("command", nargs="+", help="the command and its arguments, after --")
    options = parser.parse_args(argv)

    vectors = json.loads((options.vectors / "manifest.json").read_bytes())["vectors"]
    matched = [name for name in vectors if any(fnmatchcase(name, pattern) for pattern in options.only or ["*"])]
    names = [name for name in matched if vectors[name].get("check") not in options.without]
    if not names:
        parser.error("no vector is left to run")

    def check(name: str) -> str | None:
        return failure(options.command, options.vectors / name, vectors[name], options.without, options.timeout)

    failed = 0
    with ThreadPoolExecutor(options.jobs) as pool:
        try:
            for name, problem in zip(names, pool.map(check, names)):
                if problem:
                    failed += 1
                    print(f"FAIL {name}: {problem}", flush=True)
        except OSError as error:
            parser.error(str(error))
    print(f"{len(names) - failed} passed, {failed} failed, {len(matched) - len(names)} skipped")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
