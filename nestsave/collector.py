"""Pause Python's cycle collector while many containers are made."""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_pauses: set[object] = set()


@contextmanager
def paused() -> Iterator[None]:
    """None of a tree's containers is garbage, and searching them again and again would double the time."""
    if not gc.isenabled():
        yield
        return
    pause = object()
    try:
        _pauses.add(pause)
        gc.disable()
        yield
    finally:
        gc.enable()
        _pauses.discard(pause)


def _resume_in_child() -> None:
    """The thread that would have ended a pause is not there."""
    if _pauses:
        gc.enable()
        _pauses.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_resume_in_child)
