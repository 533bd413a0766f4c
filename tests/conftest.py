import os

import pytest
from hypothesis import settings

import nestsave

os.environ.setdefault("XLA_FLAGS", "--xla_force_host_platform_device_count=4")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
settings.register_profile("quick", derandomize=True, deadline=None, database=None, max_examples=150)
settings.register_profile("long", deadline=None, max_examples=5000)
settings.load_profile("quick")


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
