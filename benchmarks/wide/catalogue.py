"""Which jobs run on which inputs, at which sizes, in which libraries and against which peers."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks import models
from benchmarks.harness import OURS
from benchmarks.wide import cli, parts, states, training, vectors, whole
from benchmarks.wide.case import UNCHAINED
from benchmarks.wide.whole import SAFETENSORS

JOBS = {
    "save": whole.save,
    "save again": whole.save_again,
    "load": whole.load,
    "compressed save": whole.compressed_save,
    "compressed load": whole.compressed_load,
    "mmap load": whole.mmap_load,
    "load like": whole.load_like,
    "load_into": whole.load_into,
    "load at": parts.at,
    "load select": parts.select,
    "open, one tensor": parts.one_tensor,
    "open, one slice": parts.one_slice,
    "compare": parts.compare,
    "verify": whole.verify,
    "save_async, blocked": training.save_async,
    "History step": partial(training.history, incremental=False),
    "History incremental step": partial(training.history, incremental=True),
    "save_sharded": whole.save_sharded,
    "convert from safetensors": partial(whole.convert, SAFETENSORS, ".nest"),
    "convert to safetensors": partial(whole.convert, OURS, ".safetensors"),
    "ravel": vectors.ravel,
    "unravel": vectors.unravel,
    "zeros_like": vectors.zeros_like,
    "CLI inspect": cli.inspect,
    "CLI inspect --stats": cli.stats,
    "CLI diff": cli.diff,
    "CLI verify": cli.verify,
    "CLI convert from safetensors": partial(cli.convert, SAFETENSORS, ".nest"),
    "CLI convert to safetensors": partial(cli.convert, OURS, ".safetensors"),
}
_BASIC = ("save", "load")
_ALL = tuple(JOBS)
_IN_PROCESS = tuple(job for job in JOBS if not job.startswith("CLI"))
# The jobs whose work depends on the array library.
_JAX = (*_BASIC, "load like", "load select", "save_async, blocked", "ravel", "unravel", "zeros_like")
_MUTABLE = (*_JAX, "mmap load", "load_into")

_READERS = ("safetensors.numpy pread", "safetensors.numpy mmap")
_PEERS = {
    "numpy": (SAFETENSORS, *_READERS, "pickle", "h5py", "np.savez"),
    "torch": ("safetensors", "safetensors pread", *_READERS, "torch.save", "pickle", "h5py"),
    "jax": (SAFETENSORS, *_READERS, "pickle", "h5py", "Flax msgpack", "Orbax"),
}
# The others take several times as long for each tensor.
_FOR_MANY = {
    "numpy": (SAFETENSORS, "pickle", "Flax msgpack"),
    "torch": ("safetensors", SAFETENSORS, "pickle", "Flax msgpack"),
    "jax": (SAFETENSORS, "pickle", "Flax msgpack"),
}
_FOR_LARGE = {
    "numpy": (SAFETENSORS, *_READERS, "pickle", "h5py"),
    "torch": ("safetensors", "safetensors pread", *_READERS, "pickle", "h5py"),
}
_FOR_STRIDED = {"numpy": (SAFETENSORS, "pickle", "np.savez"), "torch": ("safetensors", "torch.save", "pickle")}


@dataclass(frozen=True)
class Input:
    """`label` has a place for the count. `jobs` and `peers` are by library. Counts ten times apart give a growth."""

    label: str
    make: Callable[[int], Any]
    full: tuple[int, ...]
    quick: tuple[int, ...]
    jobs: dict[str, tuple[str, ...]]
    peers: dict[str, tuple[str, ...]]
    is_pytree: bool = False
    is_strided: bool = False


def _basic(*libraries: str) -> dict[str, tuple[str, ...]]:
    return dict.fromkeys(libraries, _BASIC)


def _repeated(*libraries: str) -> dict[str, tuple[str, ...]]:
    """For inputs with enough named tensors for their layout to matter."""
    return dict.fromkeys(libraries, (*_BASIC, "save again"))


def _model(name: str, full: tuple[int, ...], quick: tuple[int, ...], jobs: Any, peers: Any = _PEERS) -> Input:
    return Input(name + " {:,}%", partial(states.model, name), full, quick, jobs, peers)


_TINY = "{:,} tiny tensors"
INPUTS = (
    Input("toy of {:,} tensors", states.toy, (20, 200), (20, 200), _repeated(*_PEERS), _PEERS),
    _model("MiniLM", (100,), (100,), {"torch": _ALL}),
    _model("MiniLM", (100,), (20,), {"numpy": _MUTABLE, "jax": _JAX}),
    _model("MiniLM", (1000,), (), _basic("torch"), _FOR_LARGE),
    _model("whisper-tiny", (100,), (9,), _repeated("torch", "jax")),
    _model("flan-t5-small", (100,), (9,), _basic("torch", "numpy")),
    Input(
        "Optax state of {:,} blocks",
        states.optax_state,
        (4, 40),
        (2,),
        {"jax": (*_BASIC, "load like")},
        _PEERS,
        is_pytree=True,
    ),
    Input("one tensor of {:,} MB", states.one_tensor, (500, 5000), (5, 50), _basic("numpy"), _FOR_LARGE),
    Input(
        "{:,} transposed tensors",
        states.transposed,
        (5, 50),
        (1, 10),
        _basic(*_FOR_STRIDED),
        _FOR_STRIDED,
        is_strided=True,
    ),
    Input("{:,} tensors of 100 KB", states.medium, (1000, 10_000), (50, 500), _repeated("torch"), _FOR_LARGE),
    Input(
        _TINY,
        models.tiny,
        (1000, 10_000),
        (300, 3000),
        {"numpy": _IN_PROCESS, "torch": _MUTABLE, "jax": _BASIC},
        _FOR_MANY,
    ),
    Input(_TINY, models.tiny, (1000, 10_000), (3000,), {"numpy": _ALL[len(_IN_PROCESS) :]}, _FOR_MANY),
    Input(_TINY, models.tiny, (100_000,), (), _basic("numpy"), _FOR_MANY),
    Input(
        "{:,} Python scalars",
        states.scalars,
        (10**6, 10**7),
        (10**4, 10**5),
        _basic("python"),
        {"python": ("pickle", "msgpack")},
    ),
    # No peer can hold this tree: each one recurses.
    Input("tree {:,} deep", states.deep, (10**5, 10**6), (10**4, 10**5), _basic("python"), {"python": (UNCHAINED,)}),
)
