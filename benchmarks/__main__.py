import sys
import tempfile
from pathlib import Path

import click

from benchmarks import convert, core, gpu, memory, partial, remote, restore, sharded, training
from benchmarks.harness import Bench, row
from benchmarks.wide.command import wide

SUITES = {
    "save": core.save,
    "load": core.load,
    "cold": core.cold,
    "tiny": core.tiny,
    "inspect": core.inspect,
    "memory": memory.memory,
    "compression": partial.compression,
    "partial": partial.partial,
    "restore": restore.restore,
    "matching": restore.matching,
    "background": training.background,
    "incremental": training.incremental,
    "sharded": sharded.sharded,
    "cluster": sharded.cluster,
    "convert": convert.convert,
    "remote": remote.remote,
    "gpu": gpu.gpu,
}


@click.command()
@click.argument("suites", nargs=-1, type=click.Choice(list(SUITES)))
@click.option("--repeats", default=5, show_default=True, help="Runs behind each median.")
@click.option("--directory", default=".", show_default=True, help="A place on the disk to measure.")
def main(suites: tuple[str, ...], repeats: int, directory: str) -> None:
    """Run some SUITES, or all, and print a Markdown table. `wide`, in place of SUITES, has its own --help."""
    row("Work", "nestsave", "Fastest peer", "Ratio", "Others (ms)")
    row(*["---"] * 5)
    for name in suites or SUITES:
        with tempfile.TemporaryDirectory(prefix="benchmark-", dir=directory) as scratch:
            SUITES[name](Bench(Path(scratch).absolute(), repeats))


if sys.argv[1:2] == ["wide"]:
    wide(sys.argv[2:], "python -m benchmarks wide")
else:
    main()
