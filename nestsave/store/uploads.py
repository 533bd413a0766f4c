"""Put a finished local file at a URL, so that a reader sees the old object or the new."""

import os
import threading
from contextlib import suppress
from typing import Any

from nestsave.progress import Meter
from nestsave.store.urls import Url, is_object_store


class _AbandonedError(Exception):
    """Makes a store abort its upload."""


def upload(local: str, url: Url, meter: Meter) -> None:
    from fsspec.callbacks import Callback

    size, reported = os.path.getsize(local), 0
    errors: list[BaseException] = []
    finished = threading.Event()

    def report(_: int | None, done: int) -> None:
        nonlocal reported
        try:
            meter.advance(count := max(min(done, size) - reported, 0))
            reported += count
        except BaseException as error:
            errors.append(error)
        if errors:
            raise _AbandonedError

    def put() -> None:
        try:
            _put(local, url, Callback(hooks={"report": report}))
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    meter.expect(size)
    # On this thread, an interrupt would end only the wait for the store, and leave its upload running or dangling.
    try:
        threading.Thread(target=put, name="nestsave").start()
    except RuntimeError:  # the interpreter is exiting, or is out of threads
        put()
    try:
        finished.wait()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
        finished.wait()
    if errors:
        raise errors[0]
    meter.advance(size - reported)


def _put(local: str, url: Url, callback: Any) -> None:
    with url.store() as (store, path):
        if is_object_store(store):
            store.put_file(local, path, callback=callback)
            return
        # Others, such as SFTP, write in place.
        temporary = f"{path}.{os.urandom(8).hex()}.nestsave-tmp"
        try:
            store.put_file(local, temporary, callback=callback)
            store.mv(temporary, path)
        except BaseException:
            with suppress(Exception):
                store.rm_file(temporary)
            raise
