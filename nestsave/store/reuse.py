"""Write a checkpoint as a root file and data files, referring to the blocks that an earlier one already has."""

import collections
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

import numpy as np
from xxhash import xxh3_128_digest

from nestsave.errors import CorruptFileError
from nestsave.progress import Meter
from nestsave.store.index import BLOCK, Block, DataFile, Index
from nestsave.store.local import Place
from nestsave.store.plan import Dataset, Plan, PlannedBlock
from nestsave.store.reader import HELD_FILES, Reader
from nestsave.store.workers import JOB_BYTES, Crew, Scratch, thread_count
from nestsave.tensors import dtypes

Located = tuple[DataFile, Block]
# Writes some datasets to a new data file, and gives that file and their blocks.
WriteData = Callable[[list[Dataset]], tuple[DataFile, list[Block]]]


class Reuser:
    """Serves one directory, and remembers which of its blocks it has verified."""

    def __init__(self, directory: Place, threads: int | None) -> None:
        self._directory, self._threads = directory, threads
        self._verified: dict[tuple[DataFile, Hashable], set[int]] = {}

    def index(
        self,
        plan: Plan,
        base: Place | None,
        kept: Mapping[str, int],
        write: WriteData,
        meter: Meter,
        usable: Callable[[str], bool] = bool,
    ) -> Index:
        """Write the blocks of a plan that the root file `base` lacks, and give the new root's index.

        `kept` has the bytes of each data file that other roots will go on using. `usable` chooses data files by name.
        """
        planned = [block for dataset in plan.datasets for block in dataset.blocks]
        found: dict[int, Located] = {}
        moved: set[int] = set()
        if base is not None:
            with suppress(CorruptFileError, FileNotFoundError), Reader(base) as reader:
                found, moved = self._reusable(reader, planned, kept, usable)
        meter.expect(reused := sum(planned[at].length for at in found))
        meter.advance(reused)
        # Blocks that have outlived their file go into one of their own, where they will not be outnumbered again.
        for chosen in (moved, set(range(len(planned))) - found.keys() - moved):
            if chosen:
                data, blocks = write(_subset(plan.datasets, chosen))
                found |= {at: (data, block) for at, block in zip(sorted(chosen), blocks)}
        files: dict[DataFile, int] = {}
        located = map(found.__getitem__, range(len(planned)))
        rows = [block._replace(file=files.setdefault(data, len(files) + 1)) for data, block in located]
        return Index(plan.forms, plan.tensor_forms, plan.tensor_starts, np.array(rows, BLOCK), list(files))

    def _reusable(
        self, reader: Reader, planned: list[PlannedBlock], kept: Mapping[str, int], usable: Callable[[str], bool]
    ) -> tuple[dict[int, Located], set[int]]:
        """Sound copies of planned blocks, by position; and the positions of those in files that are mostly dead."""
        earlier = collections.defaultdict(list)
        is_usable = np.array([False, *(usable(data.name) for data in reader.index.files)])[reader.index.blocks["file"]]
        for block in map(Block._make, reversed(reader.index.blocks[is_usable].tolist())):
            earlier[block.checksum, block.length].append(block)
        matches: dict[int, dict[int, Block]] = collections.defaultdict(dict)
        for at, checksum in enumerate(self._checksums(planned) if earlier else ()):
            # No two blocks of one index may overlap, so each stored copy serves once.
            if copies := earlier.get((checksum, planned[at].length)):
                block = copies.pop()
                matches[block.file][at] = block
        found: dict[int, Located] = {}
        moved: set[int] = set()
        verified, self._verified = self._verified, {}
        if len(matches) + 2 > HELD_FILES:  # a step adds up to two, and each costs its readers a descriptor
            by_use = sorted(matches, key=lambda file: -sum(block.stored for block in matches[file].values()))
            for file in by_use[HELD_FILES // 2 :]:
                moved |= matches.pop(file).keys()
        for file, blocks in matches.items():
            data = reader.index.files[file - 1]
            try:
                reader.file(file)
                version = (place := self._directory.join(data.name)).status().version
                with Reader(place) as own:
                    total = own.index.blocks["stored"].sum()
            except CorruptFileError:
                continue
            if 2 * max(sum(block.stored for block in blocks.values()), kept.get(data.name, 0)) < total:
                moved |= blocks.keys()
                continue
            key = (data, version)
            sound = self._verified[key] = verified.get(key, set())
            self._verify(reader, [block for block in blocks.values() if block.offset not in sound], sound)
            found |= {at: (data, block) for at, block in blocks.items() if block.offset in sound}
        return found, moved

    def _verify(self, reader: Reader, blocks: list[Block], sound: set[int]) -> None:
        def check(_: int, block: Block, scratch: Scratch) -> bool:
            if reader.is_sound(block, scratch):
                sound.add(block.offset)
            return True

        table = reader.index.blocks
        numbers = {place: at for at, place in enumerate(zip(table["file"].tolist(), table["offset"].tolist()))}
        reader.each_block([numbers[block.file, block.offset] for block in blocks], check, self._threads, Meter())

    def _checksums(self, planned: list[PlannedBlock]) -> list[bytes]:
        checksums, scratch = [b""] * len(planned), Scratch()

        def compute(at: int, block: PlannedBlock) -> None:
            tensor = block.sources[0]
            if block.origin is not None and isinstance(tensor, np.ndarray) and tensor.flags.c_contiguous:
                raw = dtypes.as_bytes(tensor)[block.origin : block.origin + block.length]
            else:
                block.fill(raw := scratch.take("raw", block.length))
            checksums[at] = xxh3_128_digest(raw.data)

        threads = min(thread_count(self._threads), 1 + sum(block.length for block in planned) // JOB_BYTES)
        Crew(planned, threads).run(compute)
        return checksums


def _subset(datasets: list[Dataset], chosen: set[int]) -> list[Dataset]:
    """Datasets for the blocks at some positions. A tensor that is not there whole loses its name and its shape."""
    subset, first = [], 0
    for dataset in datasets:
        blocks = [block for at, block in enumerate(dataset.blocks, first) if at in chosen]
        first += len(dataset.blocks)
        if not blocks:
            continue
        if len(blocks) < len(dataset.blocks):
            width = dataset.dtype.itemsize
            chunk = dataset.chunk and (blocks[0].padded // width,)
            dataset = Dataset(dataset.dtype, (sum(block.padded for block in blocks) // width,), chunk)
            start = 0
            for block in blocks:
                dataset.blocks.append(block._replace(start=start))
                start += block.padded
        subset.append(dataset)
    return subset
