"""Move a whole file to or from a URL, with the store's own upload and download."""

import os
import posixpath
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nestsave.progress import Meter
from nestsave.store.urls import Url, is_object_store


class _AbandonedError(Exception):
    """Makes a store abort its transfer."""


def upload(local: str, url: Url, meter: Meter) -> None:
    """A reader sees the old object or the new."""

    def put(store: Any, path: str, callback: Any) -> None:
        if is_object_store(store):
            store.put_file(local, path, callback=callback)
            return
        # Others, such as SFTP, write in place.
        temporary = posixpath.join(posixpath.dirname(path), f".{os.urandom(8).hex()}.nestsave-tmp")
        try:
            store.put_file(local, temporary, callback=callback)
            store.mv(temporary, path)
        except BaseException:
            with suppress(Exception):
                store.rm_file(temporary)
            raise

    _transfer(url, put, os.path.getsize(local), meter)


def download(url: Url, local: str, size: int, meter: Meter) -> None:
    _transfer(url, lambda store, path, callback: store.get_file(path, local, callback=callback), size, meter)


def _transfer(url: Url, move: Callable[[Any, str, Any], object], size: int, meter: Meter) -> None:
    errors: list[BaseException] = []
    finished, reported = threading.Event(), 0

    def report(_: int | None, done: int) -> None:
        nonlocal reported
        try:
            meter.advance(count := max(min(done, size) - reported, 0))
            reported += count
        except BaseException as error:
            errors.append(error)
        if errors:
            raise _AbandonedError

    def run() -> None:
        try:
            with url.store() as (store, path):
                from fsspec.callbacks import Callback

                move(store, path, Callback(hooks={"report": report}))
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    meter.expect(size)
    # On this thread, an interrupt would end only the wait for the store, and leave its upload running or dangling.
    try:
        threading.Thread(target=run, name="nestsave").start()
    except RuntimeError:  # the interpreter is exiting, or is out of threads
        run()
    try:
        finished.wait()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
        finished.wait()
    if errors:
        raise errors[0]
    meter.advance(size - reported)
