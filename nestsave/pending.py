"""The one background save that may be running, and the failures that nobody has seen yet."""

import atexit
import concurrent.futures.thread
import ctypes
import os
import sys
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress


class _Save(concurrent.futures.Future[None]):
    """Notes whether its outcome has reached the program."""

    seen = False

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self.seen = True
        return error


class _State:
    def __init__(self) -> None:
        self.starting = threading.RLock()
        self.saves: list[_Save] = []
        self.finalizer: object = None


_state = _State()


def wait() -> None:
    concurrent.futures.wait(_state.saves.copy())


def raise_unseen() -> None:
    """Raise the oldest failure that has not been raised before."""
    for save in [save for save in _state.saves if save.done()]:
        with suppress(ValueError):  # another thread took it
            _state.saves.remove(save)
        if not save.seen and (error := save.exception()):
            error.add_note("This is the failure of an earlier save in the background.")
            raise error


@contextmanager
def after_earlier_saves() -> Iterator[None]:
    """An earlier failure is raised only after the block, so that it does not cost the program this save too."""
    wait()
    yield
    raise_unseen()


def start(prepare: Callable[[], Callable[[], None]]) -> concurrent.futures.Future[None]:
    """Once earlier saves have ended, call `prepare`, and run the function that it returns in the background."""

    def run() -> None:
        try:
            work.pop()()
        except BaseException as error:
            traceback.clear_frames(error.__traceback__)  # they hold the snapshot
            save.set_exception(error)
        else:
            save.set_result(None)

    with _state.starting:
        if (workers := sys.modules.get("multiprocessing.util")) and not _state.finalizer:
            _state.finalizer = workers.Finalize(None, _report_at_exit, exitpriority=0)  # its children skip atexit
        wait()
        work, save = [prepare()], _Save()
        save.set_running_or_notify_cancel()
        try:
            threading.Thread(target=run, name="nestsave", daemon=False).start()
        except RuntimeError:  # the interpreter is exiting
            run()
        try:
            raise_unseen()
        finally:
            _state.saves.append(save)
    return save


@atexit.register
def _report_at_exit() -> None:
    wait()
    for save in _state.saves:
        if not save.seen and (error := save.exception()):
            print("nestsave: a save in the background failed:", file=sys.stderr)
            traceback.print_exception(error)
            _fail_the_process()


def _fail_the_process() -> None:
    """Python ignores errors at this stage, so the exit status can change only in the call that ends the process."""
    if sys.platform == "win32":
        return
    # A forked worker ends in `os._exit`, once it has flushed its queues and joined its threads.
    leave = os._exit
    os._exit = lambda status: leave(status or 1)
    # C's own exit handlers run after Python has closed its files.
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


# An upload needs thread pools, which shut down before Python waits for threads. The last hook added runs first.
with suppress(AttributeError, RuntimeError):
    threading._register_atexit(wait)  # type: ignore[attr-defined]

if hasattr(os, "register_at_fork"):  # a child has no background thread to wait for
    os.register_at_fork(after_in_child=lambda: _State.__init__(_state))
