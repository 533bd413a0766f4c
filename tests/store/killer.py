"""Stop processes at random moments while they save. It runs in a process of its own, which is safe to fork."""

import collections
import itertools
import json
import os
import random
import signal
import time
import traceback

from store.scenarios import SCENARIOS

HANG_SECONDS = 60


def save_for_ever(scenario, first, pipe):
    status = 1
    try:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.alarm(HANG_SECONDS)
        os.write(pipe, b".")
        for version in itertools.count(first):
            scenario.saver(version)()
            os.write(pipe, b".")
    except KeyboardInterrupt:
        status = 130
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(status)


def stop_once(scenario, old, number, delay):
    """The last version whose save returned."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        save_for_ever(scenario, old + 1, writing)
    os.close(writing)
    with open(reading, "rb", buffering=0) as pipe:
        pipe.read(1)
        time.sleep(delay)
        os.kill(child, number)
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert status == (130 if number == signal.SIGINT else -number), status
        return old + len(pipe.readall())


def main(name, root, number, rounds):
    scenario, moments, outcomes = SCENARIOS[name](root), random.Random(0), collections.Counter()
    scenario.saver(0)()
    old = 0
    for _ in range(int(rounds)):
        start = time.perf_counter()
        scenario.saver(old := old + 1)()
        took = time.perf_counter() - start
        assert not scenario.leftovers()
        returned = stop_once(scenario, old, int(number), moments.uniform(0, 3 * took))
        old = scenario.version()
        assert old in (returned, returned + 1)
        outcomes["with leftovers" if scenario.leftovers() else "clean"] += 1
    scenario.saver(old + 1)()
    assert not scenario.leftovers()
    print(json.dumps(outcomes))
