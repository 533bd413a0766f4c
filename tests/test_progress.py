import os
import pty
import subprocess
import sys

import pytest
from support import weights

import nestsave


def test_callable_sees_bytes_rise_to_the_total(path, compression):
    state = [weights(1_000_000, seed=n) for n in range(3)]
    for action in (
        lambda report: nestsave.save(path, state, compression=compression, progress=report),
        lambda report: nestsave.load(path, progress=report),
        lambda report: nestsave.load(path, mmap=True, progress=report),
        lambda report: nestsave.verify(path, progress=report),
    ):
        calls = []
        action(lambda *call, calls=calls: calls.append(call))
        assert calls == sorted(calls)
        assert (len(calls) > 3, calls[-1]) == (True, (12_000_000, 12_000_000))


@pytest.mark.parametrize("delay, option, shown", [(0.6, None, True), (0.6, False, False), (None, None, False)])
def test_bar_appears_on_a_terminal_after_a_second(path, delay, option, shown):
    code = f"""
import nestsave, numpy, sys, time
from nestsave.store import output
if {delay}:
    output.Output.write = lambda *_: time.sleep({delay})
nestsave.save(sys.argv[1], numpy.zeros(1 << (20 if {delay} else 4)), threads=1, progress={option})
"""
    ours, theirs = pty.openpty()
    subprocess.run([sys.executable, "-c", code, path], stderr=theirs, check=True, env=os.environ | {"TERM": "xterm"})
    os.write(theirs, b"end")
    output = b""
    while not output.endswith(b"end"):
        output += os.read(ours, 1 << 16)
    os.close(ours)
    os.close(theirs)
    assert (b"Saving" in output) == shown
