"""Change bytes, or one part of a decoded value."""

from collections.abc import Iterator, Sequence
from random import Random
from typing import Any

_EDGES = [0, 1, 2, 3, 4, 8, 16, 64, 65, *(2**bits + by for bits in (7, 8, 16, 20, 31, 32, 40, 63) for by in (-1, 0))]
_EDGES.append(2**64 - 1)
_TEXTS = ["", "/", "..", "0", "a.b", "\0", "\x1b[2J", "[/b]", "\ud800", "²", "9" * 5000, "__dict__", "__class__"]
_DTYPES = ["O", "V0", "S0", "<U0", "|V999999999", "<M8", "i4,O", "(9,9)f4", ">c16", "T", "bool", "float8_e4m3fn"]
_ODD = [None, True, -1, -(2**63), 2**64, 0.5, float("nan"), float("inf"), b"", b"\xff" * 8, [], {}, [[]], {"a": 1}]
_SHAPES = [[0, 2**62], [0, 2**31, 2**31, 2**31], [2**31, 0], [1] * 65, [1] * 33, [-1, -1]]
Steps = tuple[Any, ...]


def mutated_bytes(data: bytes, random: Random) -> bytes:
    out, at = bytearray(data), random.randrange(len(data) + 1)
    width = random.choice([1, 1, 2, 4, 8])
    match random.randrange(10):
        case 0:
            del out[at : random.choice([at + width, len(out)])]
        case 1:
            out[at:at] = random.choice([random.randbytes(width), data[at : at + width]])
        case 2:
            source = random.randrange(len(data) + 1)
            out[at : at + width] = data[source : source + width]
        case choice:
            at -= at % width * (choice % 2)  # the cells of a column are aligned
            old = int.from_bytes(data[at : at + width], "little")
            new = random.choice([random.choice(_EDGES), old + random.randint(-8, 8), old ^ 1 << random.randrange(8)])
            out[at : at + width] = (new % 256**width).to_bytes(width, "little")
    return bytes(out)


def parts(value: Any, steps: Steps = ()) -> Iterator[tuple[Steps, Any]]:
    yield steps, value
    if type(value) in (dict, list, tuple):
        for step, child in value.items() if type(value) is dict else enumerate(value):
            yield from parts(child, (*steps, step))


def mutated_value(value: Any, random: Random, donors: Sequence[Any]) -> Any:
    """A copy with one part changed. `donors` are parts of valid inputs."""
    steps, old = random.choice(list(parts(value)))
    return _replaced(value, steps, _changed(old, random, donors))


def _replaced(value: Any, steps: Steps, new: Any) -> Any:
    if not steps:
        return new
    copy = dict(value) if type(value) is dict else list(value)
    copy[steps[0]] = _replaced(value[steps[0]], steps[1:], new)
    return type(value)(copy)


def _changed(old: Any, random: Random, donors: Sequence[Any]) -> Any:
    luck = random.random()
    if luck < 0.2:
        return random.choice([*_ODD, *_SHAPES, [old], random.choice(_TEXTS), random.choice(donors)])
    if luck < 0.45 or not isinstance(old, int | str | bytes | list | tuple | dict):
        alike = (donor for donor in random.choices(donors, k=30) if type(donor) is type(old))
        return next(alike, random.choice(donors))
    if isinstance(old, int):
        return random.choice([old + 1, old - 1, old * 2, -old, random.randrange(12), random.choice(_EDGES)])
    if isinstance(old, bytes):
        return mutated_bytes(old, random)
    if isinstance(old, str):
        edited = mutated_bytes(old.encode(errors="replace"), random).decode(errors="replace")
        return random.choice([edited, random.choice(_TEXTS), random.choice(_DTYPES)])
    members = list(old.items() if isinstance(old, dict) else old)
    at, other = (random.randrange(len(members) or 1) for _ in range(2))
    match random.randrange(4) if members else 3:
        case 0:
            del members[at]
        case 1:
            members[at], members[other] = members[other], members[at]
        case 2 if isinstance(old, dict):
            members[at] = (_changed(members[at][0], random, donors), members[at][1])
        case 2:
            members.insert(at, members[other])
        case _:
            donor = random.choice(donors)
            members.insert(at, (_changed("", random, donors), donor) if isinstance(old, dict) else donor)
    return type(old)(members)
