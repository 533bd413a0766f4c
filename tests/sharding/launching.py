"""Run the checks of one module on every rank of a real job, so that many tests share one start of the processes."""

import ast
import json
import os
import socket
import subprocess
import sys
import traceback
from pathlib import Path

HERE = Path(__file__).parent


def checks(module):
    """Read without importing, since only the ranks need the framework."""
    body = ast.parse((HERE / f"{module}.py").read_text()).body
    return [node.name for node in body if isinstance(node, ast.FunctionDef) and node.name.startswith("check_")]


def launch(module, size, directory, *arguments):
    """For each rank: its exit status, its output, and the outcome of each check that it finished."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, (HERE.parent.parent, HERE.parent))),
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_force_host_platform_device_count=2",
    }
    logs, processes = [directory / f"{module}-{rank}.log" for rank in range(size)], []
    try:
        for rank, log in enumerate(logs):
            command = [sys.executable, "-m", f"sharding.{module}", *map(str, (rank, size, port, directory, *arguments))]
            with log.open("w") as output:
                processes.append(subprocess.Popen(command, env=environment, stdout=output, stderr=output))
        for process in processes:
            process.wait(300)
    finally:
        for process in processes:
            process.kill()
            process.wait()
    outputs = [log.read_text() for log in logs]
    outcomes = [dict(json.loads(line) for line in text.splitlines() if line.startswith('["check_')) for text in outputs]
    return list(zip((process.returncode for process in processes), outputs, outcomes))


def assert_passed(results, check):
    for rank, (_, _, outcomes) in enumerate(results):
        assert outcomes.get(check) is None, f"rank {rank}: {outcomes[check]}"
    for _, output, outcomes in results:
        assert check in outcomes, output


def job():
    """In a rank: its number, the size of the job, the port and the directory."""
    return *map(int, sys.argv[1:4]), Path(sys.argv[4])


def run_checks(namespace):
    for name, check in list(namespace.items()):
        if name.startswith("check_"):
            try:
                check()
                outcome = None
            except BaseException:
                outcome = traceback.format_exc()
            print("\n" + json.dumps([name, outcome]), flush=True)


def bytes_read(action):
    """The result of a load, and the bytes of the blocks that it read."""
    reports = [0]
    return action(lambda done, _: reports.append(done)), reports[-1]
