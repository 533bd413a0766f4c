"""The messages of one save, between rank 0 and each other rank.

Every rank ends by posting its *outcome*: nothing, or its error. Whoever waits for a message from it sees that instead.
Rank 0's outcome is that of the save.
"""

import collections
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from nestsave import errors
from nestsave.errors import NestsaveError
from nestsave.jobs import Board, Job
from nestsave.packing import pack, unpack
from nestsave.text import listing

_PART = 1 << 20  # both stores limit the size of a value
_FAREWELL_SECONDS = 10.0
_OUTCOME = "outcome"
_RETOLD = {cls.__name__: cls for cls in (errors.UnsupportedTypeError, errors.MismatchError, errors.LimitError)}
_EVERY_RANK = "Every rank must make the same sharded saves, in the same order"
# The saves of each job are numbered, so that its ranks agree on their keys. A destroyed group must be free to go.
_SAVES: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()


class _Mailbox:
    """Values of any size on a board, and waiting for them."""

    def __init__(self, board: Board) -> None:
        number = _SAVES[board.engine] = _SAVES.get(board.engine, 0) + 1
        self._board, self._prefix = board, f"nestsave/{number}/"

    def put(self, key: str, value: Any) -> None:
        data, key = pack(value), self._prefix + key
        first, *rest = (data[at : at + _PART] for at in range(0, len(data), _PART))
        with _reaching():
            for number, part in enumerate(rest):
                self._board.put(f"{key}+{number}", part)
            self._board.put(key, len(rest).to_bytes(4) + first)

    def get(self, key: str, *, take: bool = False) -> Any:
        """None if there is nothing yet."""
        key = self._prefix + key
        with _reaching():
            if (head := self._board.get(key)) is None:
                return None
            others = [f"{key}+{number}" for number in range(int.from_bytes(head[:4]))]
            data = b"".join([head[4:], *(self._board.get(other) or b"" for other in others)])
            for each in (key, *others) if take else ():
                self._board.remove(each)
        return unpack(data)


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0]
        raise NestsaveError(f"the job's store cannot be reached, so a rank has probably stopped ({cause})") from error


def _poll(is_done: Callable[[], object], seconds: float) -> bool:
    """Each pause is a small share of the wait so far, so a short wait ends promptly and a long one costs little."""
    start = time.monotonic()
    while not is_done():
        if (waited := time.monotonic() - start) > seconds:
            return False
        time.sleep(min(max(waited / 16, 0.0002), 1))
    return True


class Exchange:
    def __init__(self, job: Job, timeout: float | None = None) -> None:
        self.rank, self.size = job.rank, job.size
        self._round, self._silent = 0, list[int]()
        if job.board is not None:
            self._mailbox, self._timeout = _Mailbox(job.board), timeout or job.board.timeout()

    @contextmanager
    def telling(self) -> Iterator[None]:
        """An error in the block ends the save on every rank."""
        try:
            yield
        except BaseException as error:
            self._leave(vars(error).get("outcome") or [self.rank, type(error).__name__, str(error)[:2000]])
            raise

    def finish(self) -> None:
        """End a save that went well on this rank. The others wait here until rank 0 has committed it."""
        if self.rank:
            with self.telling():
                self._await([0], None)
        self._leave([])

    def ask(self, message: Any) -> Any:
        """On any rank but 0: send a message, and wait for the answer."""
        self.send(message)
        return self._await([0], f"answer/{self.rank}")[0]

    def send(self, message: Any) -> None:
        self._round += 1
        self._mailbox.put(f"{self._round}/{self.rank}", message)

    def gather(self, own: Any) -> list[Any]:
        """On rank 0: the next message of each rank."""
        self._round += 1
        return [own, *self._await(list(range(1, self.size)), f"{self._round}/{{}}")] if self.size > 1 else [own]

    def drain(self) -> None:
        """On rank 0, after an error of its own: wait until the others have ended their work."""
        with suppress(NestsaveError):
            self.gather(None)

    def answer(self, rank: int, message: Any) -> None:
        self._mailbox.put(f"answer/{rank}", message)

    def _await(self, ranks: list[int], key: str | None) -> list[Any]:
        """A message from each of some ranks, or for no key a good outcome. A failure is raised once all have spoken."""
        waiting, messages, failures = collections.deque(ranks), [], []

        def has_spoken(rank: int) -> bool:
            if key is not None and (message := self._mailbox.get(key.format(rank), take=True)) is not None:
                messages.append(message)
            elif (outcome := self._mailbox.get(f"{_OUTCOME}/{rank}")) is None:
                return False
            elif outcome or key is not None:
                failures.append(outcome or [rank, "NestsaveError", f"it is in another save. {_EVERY_RANK}"])
            return True

        def all_have_spoken() -> bool:
            while waiting and has_spoken(waiting[0]):
                waiting.popleft()
            return not waiting

        if not _poll(all_have_spoken, self._timeout):
            self._silent = [rank for rank in waiting if not has_spoken(rank)]
            if not failures and (self._silent or len(messages) < len(ranks) * (key is not None)):
                who = f"rank {listing(list(map(str, self._silent)))}" + ", or a rank that it waits for," * bool(
                    self.rank
                )
                raise NestsaveError(
                    f"{who} has been silent for {self._timeout:g} s, and may have stopped. {_EVERY_RANK}"
                )
        if failures:
            raise _retold(*failures[0])
        return messages

    def _leave(self, outcome: list[Any]) -> None:
        if self.size == 1:
            return
        with suppress(NestsaveError):  # the outcome is settled, whoever gets to hear of it
            self._mailbox.put(f"{_OUTCOME}/{self.rank}", outcome)
            if self.rank:
                return
            # The store may live in this process, which may exit as soon as the save returns.
            staying = [rank for rank in range(1, self.size) if rank not in self._silent]

            def all_have_left() -> bool:
                while staying and self._mailbox.get(f"{_OUTCOME}/{staying[-1]}", take=True) is not None:
                    staying.pop()
                return not staying

            if _poll(all_have_left, min(self._timeout, _FAREWELL_SECONDS)) and not self._silent:
                self._mailbox.get(f"{_OUTCOME}/0", take=True)


def _retold(rank: int, name: str, text: str) -> NestsaveError:
    cause = text if name in (*_RETOLD, "NestsaveError") else f"{name}: {text}"
    error = _RETOLD.get(name, NestsaveError)(f"the save failed on rank {rank}: {cause}")
    vars(error)["outcome"] = [rank, name, text]
    return error
