import os
import signal

import pytest
from effort import scaled, tally
from hypothesis import HealthCheck, settings

import nestsave

signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell ignores it for a job in the background
os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=[HealthCheck.too_slow])
settings.register_profile("quick", SEEDED, max_examples=150)
settings.register_profile("long", SEEDED, max_examples=2000)
settings.load_profile(scaled("quick", "long"))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "state.nest"


@pytest.fixture(params=[None, "zstd"])
def compression(request):
    return request.param


@pytest.fixture
def again(path):
    """Saves a state, verifies the file and loads it."""

    def round_trip(state, to=None, **options):
        nestsave.save(path, state, durable=False, **options)
        nestsave.verify(path)
        return nestsave.load(path, to=to)

    return round_trip


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def pytest_terminal_summary(terminalreporter):
    if tally:
        terminalreporter.section(f"counts, in the {scaled('quick', 'long')} mode")
        for name, count in sorted(tally.items()):
            terminalreporter.write_line(f"{count:>10,}  {name}")
