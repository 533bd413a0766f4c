"""The write pipeline: threads copy, hash and compress blocks, take turns to place them, and write them."""

import io
import operator
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from xxhash import xxh3_128_digest

from nestsave import limits
from nestsave.progress import Meter
from nestsave.store import codec, files, header
from nestsave.store.codec import Encoded
from nestsave.store.index import BLOCK, RAW, Block, Index
from nestsave.store.output import Output
from nestsave.store.plan import Dataset, PlannedBlock
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, batches, thread_count
from nestsave.tensors.dtypes import Array

if TYPE_CHECKING:
    from nestsave.store.layout import Layout

_LEAST_COST = 8 << 10  # a smaller block is as much work as this many bytes
_AS_IT_IS = Encoded(b"", RAW, 0)


@dataclass(frozen=True)
class Options:
    """How to write a file, under the names that `save` gives them."""

    compression: str | None = None
    level: int | None = None
    chunk_bytes: int | None = None
    durable: bool = True
    threads: int | None = None

    def __post_init__(self) -> None:
        for name in ("level", "chunk_bytes"):
            if (value := getattr(self, name)) is not None and not hasattr(value, "__index__"):
                raise TypeError(f"{name} must be an integer, not {value!r}")
        if self.compression not in (None, "zstd"):
            raise ValueError(f"unknown compression {self.compression!r}; use 'zstd' or None")
        if self.level is not None and self.compression is None:
            raise ValueError("level= needs compression='zstd'")
        if self.level is not None and operator.index(self.level) not in codec.LEVELS:
            raise ValueError(f"level must be from {codec.LEVELS[0]} to {codec.LEVELS[-1]}, not {self.level}")
        if not 1 <= self.block_bytes <= limits.BLOCK_BYTES:
            raise ValueError(f"chunk_bytes must be from 1 to {limits.BLOCK_BYTES:,}, not {self.chunk_bytes}")
        thread_count(self.threads)

    @property
    def block_bytes(self) -> int:
        if self.chunk_bytes is None:
            return 512 << 10 if self.compression else 1 << 20
        return operator.index(self.chunk_bytes)


class Tables(NamedTuple):
    schema: bytes
    nodes: bytes
    index_of: Callable[[Array], Index]  # from the rows of the blocks that were written

    def encoded(self, blocks: Array) -> tuple[bytes, ...]:
        return self.schema, self.nodes, self.index_of(blocks).encode()


Job = list[tuple[int, PlannedBlock]]  # each block, after the number of its dataset


def write(
    file: io.FileIO,
    datasets: list[Dataset],
    paths: Callable[[int], tuple[str, ...]],
    tables: Tables,
    options: Options,
    meter: Meter,
) -> tuple[header.Header, list[Block]]:
    """Write a whole file. `paths(number)` gives the paths of a tensor."""
    from nestsave.store import layout

    entries = tuple(
        layout.Entry(d.dtype, d.shape, d.chunk, d.tensor, () if d.tensor is None else paths(d.tensor)) for d in datasets
    )
    planned = [(number, block) for number, dataset in enumerate(datasets) for block in dataset.blocks]
    meter.expect(total := sum(block.length for _, block in planned))
    places: Layout | list[int]
    with ExitStack() as stack:
        if any(dataset.chunk for dataset in datasets):  # each chunk's place depends on the sizes of those before it
            growing = stack.enter_context(closing(layout.Layout(entries)))
            output, places, structure = Output(file, total, options.durable, {}), growing, None
        else:
            sizes = tuple(map(len, tables.encoded(np.zeros(len(planned), BLOCK))))
            offsets, structure = layout.whole(entries, sizes)
            output, places = Output(file, total, options.durable, structure.rest), offsets
        blocks = _Blocks(planned, places, output, options).write(meter)
        encoded = tables.encoded(np.array(blocks, BLOCK))
        structure = structure or growing.finish(list(map(len, encoded)))
    output.finish(structure.rest, list(zip(structure.tables, encoded)), structure.length)
    described = (header.Table(at, len(data), xxh3_128_digest(data)) for at, data in zip(structure.tables, encoded))
    written = header.Header(structure.length, tuple(described), structure.rest_checksum)
    files.write(file, 0, written.encode())
    return written, blocks


class _Blocks:
    """`places` is a layout that is still growing, or the offset of each dataset."""

    def __init__(self, planned: Job, places: "Layout | list[int]", output: Output, options: Options) -> None:
        self._places, self._output, self._level = places, output, options.level
        jobs = batches(planned, lambda step: max(step[1].padded, _LEAST_COST), JOB_BYTES)
        self._crew = Crew(list(jobs), thread_count(options.threads))
        self._scratch = Scratch()
        self._written: list[Block] = []

    def write(self, meter: Meter) -> list[Block]:
        self._crew.run(lambda number, job: meter.advance(self._write_job(number, job)))
        return self._written

    def _write_job(self, number: int, job: Job) -> int:
        chunks = [None if block.chunk_width is None else self._compress(block) for _, block in job]
        with self._crew.turn("place", number):
            extents = [self._place(*step, chunk and chunk[0]) for step, chunk in zip(job, chunks)]
            run = self._output.claim(extents)
        entries = []
        for (_, block), chunk, (offset, stored), piece in zip(job, chunks, extents, run.pieces):
            if chunk is None:
                encoded, checksum = _AS_IT_IS, _fill(block, piece)
            else:
                encoded, checksum = chunk
                piece[:] = np.frombuffer(encoded.data, np.uint8)
            checksums = (checksum, checksum if chunk is None else xxh3_128_digest(encoded.data))
            entries.append(Block(0, offset, stored, block.padded, block.length, *encoded[1:], *checksums))
        with self._crew.turn("link", number):
            self._output.link(run)
            self._written += entries
        self._output.write(run)
        return sum(block.length for _, block in job)

    def _place(self, dataset: int, block: PlannedBlock, encoded: Encoded | None) -> tuple[int, int]:
        if isinstance(places := self._places, list):
            return places[dataset] + block.start, block.length
        if encoded is None:
            return places.offset(dataset) + block.start, block.length
        return places.place_chunk(dataset, block.start, encoded), len(encoded.data)

    def _compress(self, block: PlannedBlock) -> tuple[Encoded, bytes]:
        padded = self._scratch.take("chunk", block.padded)
        checksum = _fill(block, padded[: block.length])
        padded[block.length :] = 0
        own = vars(self._scratch)
        if "encoder" not in own:
            own["encoder"] = codec.Encoder(self._level)
        return own["encoder"].encode(padded, block.chunk_width), checksum


def _fill(block: PlannedBlock, out: Array) -> bytes:
    # Hashing the copy keeps the file valid even if another thread changes the tensor meanwhile.
    block.fill(out)
    return xxh3_128_digest(out.data)
