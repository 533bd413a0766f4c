"""The write pipeline: threads copy, hash and compress blocks, take turns to place them, and write them."""

import io
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
from xxhash import xxh3_128, xxh3_128_digest

from nestsave import limits
from nestsave.progress import Meter
from nestsave.store import codec, files, header
from nestsave.store.codec import Encoded
from nestsave.store.index import RAW, Block, Index, gaps
from nestsave.store.names import Names
from nestsave.store.output import Output
from nestsave.store.plan import Dataset, PlannedBlock
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, thread_count
from nestsave.tensors.dtypes import Array

_JOB_STEPS = 256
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


Step = Dataset | PlannedBlock


def _jobs(datasets: list[Dataset]) -> Iterator[list[Step]]:
    job: list[Step] = []
    size = 0
    for dataset in datasets:
        job.append(dataset)
        for block in dataset.blocks:
            if size >= JOB_BYTES or len(job) >= _JOB_STEPS:
                yield job
                job, size = [], 0
            job.append(block)
            size += block.padded
    yield job


class Writer:
    """Writes one file: first `write_blocks`, then `finish`. `paths(number)` gives the paths of a tensor."""

    def __init__(
        self, file: io.FileIO, datasets: list[Dataset], paths: Callable[[int], list[str]], options: Options
    ) -> None:
        from nestsave.store.layout import Layout

        self._file, self._paths, self._level = file, paths, options.level
        self._total = sum(block.length for dataset in datasets for block in dataset.blocks)
        self._output = Output(file, self._total, options.durable)
        self._names = Names()
        self._scratch = Scratch()
        self._crew = Crew(list(_jobs(datasets)), thread_count(options.threads))
        self._blocks: list[Block] = []
        self._layout = Layout(datasets)

    def close(self) -> None:
        self._layout.close()

    def write_blocks(self, meter: Meter) -> list[Block]:
        meter.expect(self._total)
        self._crew.run(lambda number, job: meter.advance(self._write_job(number, job)))
        self._output.finish()
        return self._blocks

    def finish(self, schema: bytes, nodes: bytes, index: Index) -> header.Header:
        """Write the tables, then HDF5's structures, which lie between our blocks, and then the header."""
        tables = tuple(map(self._write_table, header.TABLES, (schema, nodes, index.encode())))
        self._layout.close()
        sink, rest = self._layout.sink, xxh3_128()
        for start, stop in gaps(index, tables, sink.length):
            data = sink.contents(start, stop)
            rest.update(data)
            if data.count(0) < len(data):
                files.write(self._file, start, data)
        self._file.truncate(sink.length)
        written = header.Header(sink.length, tables, rest.digest())
        files.write(self._file, 0, written.encode())
        return written

    def _write_job(self, number: int, job: list[Step]) -> int:
        blocks = [step for step in job if isinstance(step, PlannedBlock)]
        chunks = [None if block.chunk_width is None else self._compress(block) for block in blocks]
        with self._crew.turn("place", number):
            extents, remaining = [], iter(chunks)
            for step in job:
                if isinstance(step, Dataset):
                    self._add(step)
                elif (chunk := next(remaining)) is None:
                    extents.append((self._layout.place(step), step.length))
                else:
                    extents.append((self._layout.place_chunk(step, chunk[0]), len(chunk[0].data)))
            run = self._output.claim(extents)
        entries = []
        for block, chunk, (offset, stored), piece in zip(blocks, chunks, extents, run.pieces):
            if chunk is None:
                encoded, checksum = _AS_IT_IS, _fill(block, piece)
            else:
                encoded, checksum = chunk
                piece[:] = np.frombuffer(encoded.data, np.uint8)
            checksums = (checksum, checksum if chunk is None else xxh3_128_digest(encoded.data))
            entries.append(Block(0, offset, stored, block.padded, block.length, *encoded[1:], *checksums))
        with self._crew.turn("link", number):
            self._output.link(run)
            self._blocks += entries
        self._output.write(run)
        return sum(block.length for block in blocks)

    def _compress(self, block: PlannedBlock) -> tuple[Encoded, bytes]:
        padded = self._scratch.take("chunk", block.padded)
        checksum = _fill(block, padded[: block.length])
        padded[block.length :] = 0
        own = vars(self._scratch)
        if "encoder" not in own:
            own["encoder"] = codec.Encoder(self._level)
        return own["encoder"].encode(padded, block.chunk_width), checksum

    def _add(self, dataset: Dataset) -> None:
        if dataset.tensor is None:
            self._layout.add(dataset, self._names.of_pool(dataset.dtype))
        else:
            self._layout.add(dataset, self._names.of_tensor(dataset.tensor, self._paths(dataset.tensor)))

    def _write_table(self, name: str, data: bytes) -> header.Table:
        offset = self._layout.add_table(name, len(data))
        files.write(self._file, offset, data)
        return header.Table(offset, len(data), xxh3_128_digest(data))


def _fill(block: PlannedBlock, out: Array) -> bytes:
    # Hashing the copy keeps the file valid even if another thread changes the tensor meanwhile.
    block.fill(out)
    return xxh3_128_digest(out.data)
