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
    abandoned, finished = threading.Event(), threading.Event()
    meter.expect(os.path.getsize(local))

    def put() -> None:
        try:
            _put(local, url, meter, abandoned)
        except BaseException as error:
            errors.append(error)
        finally:
            finished.set()

    # An interrupt would only end our wait for an asynchronous store, and leave its upload running or dangling.
    errors: list[BaseException] = []
    try:
        threading.Thread(target=put, name="nestsave").start()
    except RuntimeError:  # the interpreter is exiting
        put()
    try:
        finished.wait()
    finally:
        abandoned.set()
        finished.wait()
    if errors:
        raise errors.pop()


def _put(local: str, url: Url, meter: Meter, abandoned: threading.Event) -> None:
    from fsspec.callbacks import Callback

    def advance(count: int = 1) -> None:
        if abandoned.is_set():
            raise _AbandonedError
        meter.advance(count)

    callback: Any = Callback()
    callback.relative_update = advance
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
