"""What the disk and the memory can do with no other work, in bytes a second."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.harness import THREADS, Bench, remove, timed
from benchmarks.peers import FORMATS, time_save


def rates(bench: Bench, nbytes: int) -> dict[str, float]:
    path, source, kept = bench.directory / "rates", np.ones(nbytes, np.uint8), np.ones(nbytes, np.uint8)

    def write() -> float:
        remove(path)
        return time_save("disk", path, {"bytes": source})

    def copy(target: np.ndarray) -> np.ndarray:
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(np.copyto, np.array_split(target, THREADS), np.array_split(source, THREADS)))
        return target

    seconds = bench.medians(
        {
            "disk, direct write and sync": write,
            "disk, direct read": lambda: timed(lambda: FORMATS["disk"]().load(path)),
            "memory, allocate and copy": lambda: timed(lambda: copy(np.empty_like(source))),
            "memory, copy": lambda: timed(lambda: copy(kept)),
        }
    )
    remove(path)
    return {name: nbytes / each for name, each in seconds.items()}
