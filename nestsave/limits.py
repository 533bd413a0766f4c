"""The format's limits. Writers and readers enforce the same ones."""

from nestsave.errors import LimitError

NODES = 50_000_000
DEPTH = 1_000_000
NESTING = 16  # of tuples inside one key, and of structures inside one dtype
DIMENSIONS = 64
BLOCK_BYTES = 1 << 30
TABLE_BYTES = 1 << 31  # each of /schema, /nodes and /index


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise LimitError(f"{what} is {found:,}, past the limit of {limit:,}")
