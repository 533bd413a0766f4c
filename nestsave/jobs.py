"""The distributed job that this process is in, and the key-value store that its framework already runs.

The store carries no collective of the training, so a background thread may use it at any time.
"""

import os
import sys
from typing import Any, NamedTuple, Protocol

_JAX_TIMEOUT = 1800.0  # JAX has no timeout of a group, so this is torch's default


class Board(Protocol):
    engine: Any  # lives as long as the job

    def timeout(self) -> float: ...

    def put(self, key: str, value: bytes) -> None: ...

    def get(self, key: str) -> bytes | None:
        """It never waits: that would hold up every other user of the connection."""

    def remove(self, key: str) -> None: ...


class Job(NamedTuple):
    rank: int = 0
    size: int = 1
    board: Board | None = None


class _TorchBoard:
    def __init__(self, distributed: Any) -> None:
        self.engine = distributed.group.WORLD
        # An elastic job keeps its store through a restart, with whatever the killed ranks left there.
        attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._store = distributed.PrefixStore(attempt, distributed.distributed_c10d._get_default_store())

    def timeout(self) -> float:
        try:
            return self.engine._get_backend(self.engine._device_types[0]).options._timeout.total_seconds()
        except (AttributeError, IndexError, RuntimeError):  # a backend without options
            return self._store.timeout.total_seconds()

    def put(self, key: str, value: bytes) -> None:
        self._store.set(key, value)

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None

    def remove(self, key: str) -> None:
        self._store.delete_key(key)


class _JaxBoard:
    def __init__(self, state: Any) -> None:
        self.engine, self._client = state, state.client

    def timeout(self) -> float:
        return _JAX_TIMEOUT

    def put(self, key: str, value: bytes) -> None:
        self._client.key_value_set_bytes(key, value, allow_overwrite=True)

    def get(self, key: str) -> bytes | None:
        try:
            return self._client.key_value_try_get_bytes(key)
        except RuntimeError as error:
            if not str(error).startswith("NOT_FOUND"):
                raise
            return None

    def remove(self, key: str) -> None:
        self._client.key_value_delete(key)


def current() -> Job:
    """A plain process is a job of one rank."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
        return Job(distributed.get_rank(), distributed.get_world_size(), _TorchBoard(distributed))
    state: Any = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    if state is not None and state.client is not None and state.num_processes > 1:
        return Job(state.process_id, state.num_processes, _JaxBoard(state))
    return Job()
