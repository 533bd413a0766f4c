"""The format's limits. Writers and readers enforce the same ones."""

from nestsave.errors import LimitError

NODES = 50_000_000  # in a tree, and entries in any other array of a table
DEPTH = 1_000_000
RECURSIVE_DEPTH = 1_000  # of the containers that Python frees by recursion in C, which would overflow its stack
NESTING = 16  # of structures and arrays in one dtype
KEY_NESTING = 32  # of arrays and maps in one encoded key. A tuple takes two
KEY_BYTES = 1 << 16  # of a key that is no plain value, encoded
DIMENSIONS = 64
TABLE_BYTES = 1 << 30  # each of /schema, /nodes (which has the metadata) and /index
BLOCK_BYTES = 1 << 30  # after decoding
EXPANSION = 1 << 15  # of a block, which is also the most that zstd can give: 128 KiB from a run-length block of 4 bytes


def check(what: str, found: int, limit: int) -> None:
    if found > limit:
        raise LimitError(f"{what} is {found:,}, past the limit of {limit:,}")


def check_running(what: str, so_far: int, limit: int) -> None:
    """For a count that is not finished, since finishing it would be slow."""
    if so_far > limit:
        raise LimitError(f"{what} is past the limit of {limit:,}")
