"""Loads and saves against an S3 server on 127.0.0.1: SeaweedFS if `weed` is on the PATH, or else moto."""

import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from click.testing import CliRunner

import nestsave
from benchmarks import models
from benchmarks.harness import OURS, Bench, row, timed
from nestsave.cli import main

_HOST = "127.0.0.1"
_URL = "s3://bench/model.nest"


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        return [stack.enter_context(socket.create_server((_HOST, 0))).getsockname()[1] for _ in range(count)]


def _command(directory: Path) -> tuple[str, list[str], int]:
    port, *others = _free_ports(8)
    if not shutil.which("weed"):
        return "moto", [sys.executable, "-m", "moto.server", "-H", _HOST, "-p", str(port)], port
    names = (
        "s3.port.grpc",
        *(f"{part}.port{kind}" for part in ("master", "volume", "filer") for kind in ("", ".grpc")),
    )
    flags = {"dir": directory, "ip": _HOST, "ip.bind": _HOST, "s3.port": port, **dict(zip(names, others))}
    flags |= {"master.telemetry": "false", "s3.port.iceberg": 0, "volume.max": 32}
    flags |= {f"{part}.localSocket": f"{part}.sock" for part in ("filer", "s3")}
    return "SeaweedFS", ["weed", "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())], port


@contextmanager
def _serving(directory: Path) -> Iterator[tuple[str, Any, dict[str, Any]]]:
    import s3fs

    name, command, port = _command(directory)
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    options = {"endpoint_url": f"http://{_HOST}:{port}", "key": "dummy-key", "secret": "dummy-secret"}
    keys = {"AWS_ACCESS_KEY_ID": options["key"], "AWS_SECRET_ACCESS_KEY": options["secret"]}
    quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, cwd=directory, env=os.environ | keys, **quiet) as server:
        try:
            for _ in range(300):
                with suppress(OSError), socket.create_connection((_HOST, port)):
                    break
                time.sleep(0.1)
            (store := s3fs.S3FileSystem(**options)).mkdir("bench")
            yield name, store, options
        finally:
            server.kill()


@contextmanager
def _counting(store: Any) -> Iterator[list[int]]:
    """The bytes of each response that this store's client gets."""
    sizes: list[int] = []

    def note(parsed: dict[str, Any], **_: Any) -> None:
        sizes.append(parsed.get("ContentLength", 0) if "Body" in parsed else 0)

    store.s3.meta.events.register("after-call.s3", note)
    yield sizes
    store.s3.meta.events.unregister("after-call.s3", note)


def remote(bench: Bench) -> None:
    state, local = models.weights("GPT-2"), bench.directory / "model.nest"
    with _serving(bench.directory) as (server, store, options):
        nestsave.save(_URL, state, storage_options=options)
        size = store.size(_URL)

        def ranges(step: int) -> object:
            starts = list(range(0, size, step))
            return store.cat_ranges([_URL] * len(starts), starts, [start + step for start in starts], batch_size=16)

        downloads = {
            OURS: lambda: timed(lambda: nestsave.load(_URL, storage_options=options)),
            "s3fs cat_file": lambda: timed(lambda: store.cat_file(_URL)),
            "16 ranges of 8 MiB at a time": lambda: timed(lambda: ranges(8 << 20)),
            "16 ranges of 32 MiB at a time": lambda: timed(lambda: ranges(32 << 20)),
        }
        bench.compare(f"Load GPT-2 from {server}, against a bare download", downloads, 0.8)

        with _counting(store) as sizes:
            flags = [f"--storage-option={name}={value}" for name, value in options.items()]
            assert CliRunner().invoke(main, ["inspect", _URL, *flags]).exit_code == 0
        row("`inspect` of GPT-2 on S3", f"{len(sizes)} requests, {sum(sizes):,} bytes", "", "(at most 4 requests)")
        with _counting(store) as sizes:
            tensor = nestsave.load(_URL, at="h.5.mlp.c_fc.weight", storage_options=options)
        fetched = f"{len(sizes)} requests, {sum(sizes):,} bytes"
        row(f"One tensor of {tensor.nbytes:,} bytes", fetched, "", f"{sum(sizes) / tensor.nbytes - 1:+.1%} bytes")

        nestsave.save(local, state, durable=False)
        uploads = {
            OURS: lambda: timed(lambda: nestsave.save(_URL, state, storage_options=options)),
            "s3fs put_file": lambda: timed(lambda: store.put_file(local, _URL)),
        }
        ours, bare = bench.medians(uploads).values()
        row(
            f"Save GPT-2 to {server}, against a bare upload",
            f"{ours * 1e3:.4g} ms",
            f"s3fs put_file {bare * 1e3:.4g} ms",
            f"{bare / ours:.2f}x",
        )
