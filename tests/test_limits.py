"""Each limit is passed for real, in a process whose memory and processor time are capped."""

import json

import msgpack
import numpy as np
import pytest
from support import forge, run
from xxhash import xxh3_128_digest

import nestsave
from nestsave import limits
from nestsave.store import header

CAPPED = """
import io, json, os, resource, sys, contextlib
import numpy as np, nestsave, nestsave.cli, nestsave.store.layout
path, megabytes, seconds = sys.argv[1], *map(int, sys.argv[2:4])
exec(sys.argv[4])
with open("/proc/self/statm") as status:
    size = int(status.read().split()[0]) * resource.getpagesize() + (megabytes << 20)
resource.setrlimit(resource.RLIMIT_AS, (size, size))
resource.setrlimit(resource.RLIMIT_CPU, (spent := int(sum(os.times()[:2])) + seconds, spent))

def inspect(*arguments):
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        return nestsave.cli.main(["inspect", path, *arguments], standalone_mode=False)

outcomes = []
for action in sys.argv[5:]:
    try:
        outcomes.append(repr(eval(action))[:100])
    except nestsave.NestsaveError as error:
        outcomes.append(f"{type(error).__name__}: {error}")
print(json.dumps(outcomes))
"""


def capped(path, *actions, setup="", megabytes=300, seconds=20):
    return json.loads(run(CAPPED, path, megabytes, seconds, setup, *actions).stdout)


def nested(wrap, depth):
    return f"state = 0\nfor _ in range({depth}): state = {wrap}"


@pytest.mark.parametrize(
    "setup, options, message",
    [
        (nested("[state, state]", 60), "", "number of nodes"),
        ("state = [[0.5] * 10_000] * 10_000", "", "number of nodes"),
        (f"state = [None] * {limits.NODES + 1}", "", "number of nodes"),
        (nested("[state]", limits.DEPTH + 1), "", "depth of the tree"),
        (nested("(state,)", limits.KEY_NESTING // 2 + 1) + "\nstate = {state: 1}", "", "nesting of a key"),
        (
            nested("[('a', state or 'u1')]", limits.NESTING + 1) + "\nstate = {'x': np.zeros(1, state)}",
            "",
            "x: the nest",
        ),
        (nested("slice(state)", limits.RECURSIVE_DEPTH + 1), "", "nesting of deques"),
        ("state = {tuple(range(50_000)): 1}", "", "size of a key"),
        (f"state = {{'x': np.empty(0, 'V{limits.BLOCK_BYTES + 1}')}}", "", "x: the size of one element"),
        ("state = np.broadcast_to(np.uint8(0), 10**9)", "chunk_bytes=1", "size of /index"),
        (f"state, notes = 0, bytes({limits.TABLE_BYTES + 1})", "metadata={'notes': notes}", "value in the metadata"),
    ],
)
def test_a_save_past_a_limit_is_refused_and_keeps_the_old_file(path, setup, options, message):
    path.write_bytes(b"old")
    (outcome,) = capped(path, f"nestsave.save(path, state, {options})", setup=setup, megabytes=400)
    assert outcome.startswith(f"LimitError: {path}: ") and message in outcome
    assert [file.read_bytes() for file in path.parent.iterdir()] == [b"old"]


def test_text_that_would_fill_many_tables_is_refused_after_one(path):
    setup = "state = ['x' * 100_000] * 1_000_000"
    (outcome,) = capped(path, "nestsave.save(path, state)", setup=setup, megabytes=1500)
    assert outcome.startswith("LimitError") and "size of /nodes" in outcome


def tree(types, payloads):
    return lambda nodes: nodes.update(state=[types, payloads])


def nest(value, wrap, depth):
    for _ in range(depth):
        value = wrap(value)
    return value


def with_key(key):
    return {"nodes": tree([2, 0], [[key], 0])}


def with_form(dtype, shape):
    return {"index": lambda index: index["forms"].append([dtype, shape])}


def padded_to(size):
    return {"index": lambda index: index["blocks"].update(padded=np.array([size], "<u4").tobytes())}


@pytest.fixture
def sample(path):
    """Its types are 0 for a plain value, 1 for a tensor, 2 for a dict and 3 for a list."""
    nestsave.save(path, {"a": [np.zeros(1000)]}, compression="zstd")
    return path


PAST = {
    "depth": lambda: {"nodes": tree([3] * (limits.DEPTH + 1), [1] * limits.DEPTH + [0])},
    "nesting of deques": lambda: {
        "schema": added(["box", "deque", "", ["value", "maxlen"], []]),
        "nodes": tree([4, 3] * 200_000 + [0] * 200_001, [None, 1] * 200_000 + [None] * 200_001),
    },
    "nesting of a key": lambda: with_key(nest(0, lambda key: ["builtin", "builtins.tuple", [key]], 100)),
    "size of a key": lambda: with_key(["builtin", "fractions.Fraction", [3**500_000, 2**800_000]]),
    "nesting of a dtype": lambda: with_form(nest("int8", lambda base: {"base": base, "shape": [1]}, 100), []),
    "dimensions": lambda: with_form("int8", [1] * (limits.DIMENSIONS + 1)),
    "one element": lambda: with_form(f"|V{limits.BLOCK_BYTES + 1}", [0]),
    "block's size": lambda: padded_to(limits.BLOCK_BYTES + 8),
    "expansion": lambda: padded_to(limits.BLOCK_BYTES),
}


@pytest.mark.parametrize("what", PAST)
def test_a_file_past_a_limit_is_refused(sample, what):
    forge(sample, **PAST[what]())
    (outcome,) = capped(sample, "nestsave.load(path)")
    assert outcome.startswith(f"LimitError: {sample}: ") and what in outcome


def with_nodes_table(path, data, length=None):
    """Append a table that `forge` could not make. Past `data`, the file is a hole."""
    old = header.decode(path.read_bytes(), None)
    table = header.Table(old.length, length or len(data), xxh3_128_digest(data))
    new = header.Header(old.length + table.length, (old.tables[0], table, old.tables[2]), old.rest_checksum)
    with open(path, "r+b") as file:
        file.write(new.encode())
        file.seek(old.length)
        file.write(data)
        file.truncate(new.length)


def test_a_table_past_its_size_is_refused_unread(sample):
    with_nodes_table(sample, b"", limits.TABLE_BYTES + 1)
    (outcome,) = capped(sample, "nestsave.open(path)", megabytes=50)
    assert outcome.startswith("LimitError") and "size of /nodes" in outcome


def test_too_many_nodes_are_refused_before_they_are_made(sample):
    column = msgpack.Packer().pack_array_header(limits.NODES + 1) + bytes(limits.NODES + 1)
    with_nodes_table(sample, b"\x81" + msgpack.packb("state") + b"\x92" + column + b"\x90")
    (outcome,) = capped(sample, "nestsave.open(path)", megabytes=200)
    assert outcome.startswith("LimitError") and "number of nodes" in outcome


def test_arrays_that_only_claim_their_lengths_take_no_memory(sample):
    with_nodes_table(sample, msgpack.Packer().pack_array_header(500_000) * 500 + bytes(500_000))
    (outcome,) = capped(sample, "nestsave.open(path)", megabytes=50)
    assert outcome.startswith("CorruptFileError") and "ends inside a value" in outcome


def added(*types):
    return lambda schema: schema.extend(types)


LONG, MANY = "x" * 100_000, 20_000
COLLIDING = [number * (2**61 - 1) for number in range(MANY)]
# Each is a valid file of a few hundred kB, in which something is used many times over. Added types count from 4.
WASTEFUL = {
    "a long key over many leaves": {"nodes": tree([2, 3] + [0] * MANY, [[LONG], MANY] + [0] * MANY)},
    "a long field in many records": {
        "schema": added(["record", "record", LONG, [LONG], []]),
        "nodes": tree([3] + [4, 1] * MANY, [MANY] + [None, 0] * MANY),
    },
    "a long name on many values": {
        "schema": added(["value", LONG, LONG, [], []], ["tensor", LONG, LONG, [], []]),
        "nodes": tree([3] + [4, 5] * MANY, [2 * MANY] + [None, 0] * MANY),
    },
    "a long field in the metadata": {
        "schema": added(["record", "record", "R", [LONG], []]),
        "nodes": lambda nodes: nodes.update(metadata=[[2, 3] + [4, 0] * MANY, [["m"], MANY] + [None, 0] * MANY]),
    },
    "a tie at every depth": {"nodes": tree([3] * MANY + [1] * (MANY + 1), [2] * MANY + [0] * (MANY + 1))},
    "boxes in boxes": {
        "schema": added(["box", "static", "", ["value", "more"], []]),
        "nodes": tree([4] * MANY + [1] * (MANY + 1), [None] * MANY + [0] * (MANY + 1)),
    },
    "a wide dtype on many tensors": {
        "index": lambda index: index["forms"][0].__setitem__(
            0, {"fields": [[str(at), "int8", 0] for at in range(MANY)], "size": 8, "aligned": False}
        ),
        "nodes": tree([3] + [1] * MANY, [MANY] + [0] * MANY),
    },
    "keys of one hash": {"nodes": tree([2] + [0] * MANY, [COLLIDING] + [0] * MANY)},
    "a huge fraction": {
        "schema": added(["value", "builtin", "fractions.Fraction", [], []]),
        "nodes": tree([4], [[3**2_000_000, 7**1_000_000]]),
    },
    "countless empty elements": {"index": lambda index: index["forms"].__setitem__(0, ["|V0", [2**60]])},
}


@pytest.mark.parametrize("name", WASTEFUL)
def test_a_small_file_is_cheap_to_open_and_inspect(sample, name):
    forge(sample, **WASTEFUL[name])
    assert sample.stat().st_size < 1_000_000
    actions = ["len(repr(nestsave.open(path))) < 10**5", "inspect()", "inspect('--all')", "inspect('--json')"]
    assert capped(sample, *actions, "inspect('--stats')") == ["True", *["None"] * 4]


def test_the_cap_is_real(path):
    result = run(CAPPED, path, 50, 20, "", "bytearray(100 << 20)", check=False)
    assert "MemoryError" in result.stderr


@pytest.mark.parametrize(
    "fields, types, payloads, outcome",
    [
        ("objects items shape dtype", [3, 6, 0, 0, 0], [0, 2, "a", 10**9, None], "CorruptFileError"),
        ("masked data mask fill_value hard_mask", [1, 0, 5, 0], [0, None, [0, 10**8, 1], False], "masked("),
    ],
)
def test_the_parts_of_an_array_cannot_ask_for_memory(sample, fields, types, payloads, outcome):
    kind, *fields = fields.split()
    others = ["value", "builtin", "builtins.range", [], []], ["sequence", "tuple", "", [], []]
    forge(sample, schema=added(["record", kind, "", fields, []], *others), nodes=tree([4, *types], [None, *payloads]))
    assert capped(sample, "nestsave.load(path)", megabytes=100)[0].startswith(outcome)
