"""The states of random generators, as plain data."""

import random
from typing import Any

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.packing import require

BIT_GENERATORS = ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")


def python_state(generator: Any) -> Any:
    version, words, gauss = generator.getstate()
    return [version, np.array(words, "<u4").tobytes(), gauss]


def python_generator(state: Any) -> random.Random:
    version, words, gauss = state
    generator = random.Random(0)
    generator.setstate((version, tuple(np.frombuffer(words, "<u4").tolist()), gauss))
    return generator


def _plain(state: dict[str, Any]) -> dict[str, Any]:
    if state.get("bit_generator", BIT_GENERATORS[0]) not in BIT_GENERATORS:
        raise UnsupportedTypeError("its bit generator is not one of NumPy's own")
    return {
        name: _plain(value) if isinstance(value, dict) else np.array(value, object).tolist()
        for name, value in state.items()
    }


def _seeds(seeds: Any) -> Any:
    entropy = seeds.entropy
    return {
        "entropy": int(entropy) if np.isscalar(entropy) else list(map(int, entropy)),  # type: ignore[arg-type]
        "spawn_key": list(map(int, seeds.spawn_key)),
        "pool_size": seeds.pool_size,
        "n_children_spawned": seeds.n_children_spawned,
    }


def bits_state(bits: Any) -> Any:
    """With the seed sequence, so that `spawn` goes on as it would have."""
    seeds = bits.seed_seq
    return [_plain(bits.state), _seeds(seeds) if type(seeds) is np.random.SeedSequence else None]


def bit_generator(saved: Any) -> Any:
    state, seeds = saved
    require(state["bit_generator"] in BIT_GENERATORS, "unknown bit generator")
    # NumPy trusts these positions, and would read outside its buffers.
    require(0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4, "impossible position")
    require(seeds is None or seeds["pool_size"] <= 1024, "impossible pool size")
    bits = getattr(np.random, state["bit_generator"])(seeds and np.random.SeedSequence(**seeds))
    bits.state = state
    return bits


def legacy_state(generator: Any) -> Any:
    return _plain(generator.get_state(legacy=False))


def legacy_generator(state: Any) -> Any:
    generator = np.random.RandomState(bit_generator([state, None]))
    generator.set_state(state)
    return generator


def torch_state(generator: Any) -> Any:
    return [str(generator.device), generator.get_state().numpy().tobytes()]


def torch_generator(torch: Any, saved: Any) -> Any:
    """None if the generator's device is not here."""
    device, state = torch.device(saved[0]), saved[1]
    if device.type != "cpu" and not (device.type == "cuda" and (device.index or 0) < torch.cuda.device_count()):
        return None
    return torch.Generator(device).set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def algorithm(generator: Any) -> str:
    """Equal for generators that can take each other's state."""
    if generator is random or isinstance(generator, random.Random):
        return "random.Random"
    if hasattr(generator, "get_state"):
        if hasattr(generator, "device"):
            return f"torch.Generator on {generator.device.type}"
        return f"numpy.RandomState of {generator.get_state(legacy=False)['bit_generator']}"
    return f"numpy.{type(getattr(generator, 'bit_generator', generator)).__name__}"


def copy_state(source: Any, target: Any) -> None:
    """Make `target` go on as `source` would. They have the same `algorithm`."""
    if isinstance(source, random.Random):
        target.setstate(source.getstate())
    elif isinstance(source, np.random.RandomState):
        target.set_state(source.get_state(legacy=False))
    elif hasattr(source, "get_state"):
        target.set_state(source.get_state())
    else:  # unlike `state`, this carries the seed sequence
        source, target = (getattr(each, "bit_generator", each) for each in (source, target))
        target.__setstate__(source.__getstate__())
