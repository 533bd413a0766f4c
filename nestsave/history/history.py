"""Save, keep and load the steps of a training run."""

import concurrent.futures
import copy
import dataclasses
import errno
import operator
import os
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from nestsave import background, loading, pending, saving
from nestsave.errors import CorruptFileError, about
from nestsave.history import incremental as increments
from nestsave.history import steps
from nestsave.history.policy import Policy
from nestsave.history.steps import Step
from nestsave.progress import Progress
from nestsave.restoring.report import Report
from nestsave.saving import Contents
from nestsave.sharding import shares, writing
from nestsave.store import commit, places
from nestsave.store.local import Place
from nestsave.store.places import StorageOptions
from nestsave.store.reuse import Reuser
from nestsave.store.writer import Options
from nestsave.text import listing
from nestsave.tree.select import Patterns

Result = TypeVar("Result")


class History:
    """A directory with a file for each step. The files are its only state.

    Args:
        keep_last: Keep this many of the most recently saved steps.
        keep_best: Keep the best steps by a metric, like `("val_loss", "min", 3)`.
        keep_every: Keep each step whose number is a multiple of this. With no `keep_*`, every step is kept.
        incremental: Write only the blocks that have changed since the latest step.
        sharded: Whether all ranks save together, as in `save_sharded`. By default, if a tensor is sharded.
        options: Those of `save`, for every step.
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        *,
        keep_last: int | None = None,
        keep_best: tuple[str, str, int] | None = None,
        keep_every: int | None = None,
        incremental: bool = False,
        sharded: bool | None = None,
        select: Patterns | None = None,
        metadata: Mapping[Any, Any] | None = None,
        progress: Progress = None,
        storage_options: StorageOptions = None,
        **options: Any,
    ) -> None:
        self._directory = places.of(directory, storage_options).absolute()
        self._policy, self._options = Policy(keep_last, keep_best, keep_every), Options(**options)
        self._select, self._metadata, self._progress, self._sharded = select, metadata, progress, sharded
        self._reuser = Reuser(self._directory, self._options.threads) if incremental else None
        self._scanner = steps.Scanner(self._directory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.wait()

    def __repr__(self) -> str:
        return f"History({self._directory!r})"

    def save(self, step: int, state: Any, metrics: Mapping[str, Any] | None = None) -> None:
        """Save a step, which becomes the latest, and then remove the steps that are no longer kept."""
        with pending.after_earlier_saves():
            collect, write = self._saver(step, state, metrics, self._progress)
            write(collect())

    def save_async(
        self, step: int, state: Any, metrics: Mapping[str, Any] | None = None
    ) -> concurrent.futures.Future[None]:
        """Like `save`, but returns as soon as `state` is copied. See `nestsave.save_async`."""
        return background.start(*self._saver(step, state, metrics, self._progress or False), self._options.threads)

    def wait(self) -> None:
        """Wait for a background save, and raise its failure if nothing else has."""
        pending.wait()
        pending.raise_unseen()

    def steps(self) -> list[int]:
        """The numbers of the steps that are on disk, ascending."""
        return sorted(step.number for step in self._scanner.scan())

    def latest(self) -> int | None:
        """The step that was saved last, even if it is damaged."""
        return next((step.number for step in reversed(self._scanner.scan())), None)

    def best(self) -> int | None:
        if self._policy.best is None:
            raise ValueError("best() needs a History with keep_best, like ('val_loss', 'min', 3)")
        return next((step.number for step in self._policy.ranked(self._scanner.scan())), None)

    def path(self, step: int) -> Path | Place:
        """A `pathlib.Path`, or else a URL that carries its storage options into any function of nestsave."""
        place = self._place(step)
        return Path(place) if place.is_local else place

    def _place(self, step: int) -> Place:
        if not hasattr(step, "__index__"):
            raise TypeError(f"a step is a whole number, not {type(step).__name__}; the order is save(step, state)")
        if isinstance(step, bool) or operator.index(step) < 0:
            raise ValueError(f"a step is a whole number from 0, not {step!r}")
        return self._directory.join(steps.file_name(operator.index(step)))

    def load(self, step: int | None = None, **options: Any) -> Any:
        """`nestsave.load` of a step, by default the latest."""
        return self._read(step, lambda path: loading.load(path, **options))

    def load_into(self, target: Any, step: int | None = None, **options: Any) -> Report:
        """`nestsave.load_into` from a step, by default the latest."""
        return self._read(step, lambda path: loading.load_into(path, target, **options))

    def _read(self, step: int | None, read: Callable[[Place], Result]) -> Result:
        self.wait()
        while True:
            found = self._scanner.scan()
            try:
                return self._read_one(step, found, read)
            except (CorruptFileError, FileNotFoundError):
                # A running job may have replaced the latest step since the scan.
                if step is not None or [each.mark for each in self._scanner.scan()] == [each.mark for each in found]:
                    raise

    def _read_one(self, step: int | None, found: list[Step], read: Callable[[Place], Result]) -> Result:
        number = found[-1].number if step is None and found else step
        if number is None or not self._place(number).exists():
            have = f"has the steps {listing([str(each.number) for each in reversed(found)])}" if found else "is empty"
            problem = f"No {'steps' if step is None else f'step {step}'}: the history {have}"
            raise FileNotFoundError(errno.ENOENT, problem, self._directory.name)
        try:
            return read(self._place(number))
        except CorruptFileError as error:
            good = next((each.number for each in reversed(found) if each.number != number and _is_sound(each)), None)
            advice = "No other step is good." if good is None else f"The newest good step is {good}: pass step={good}."
            error.args = (f"{str(error).rstrip('.')}. {advice}",)
            raise

    def _saver(
        self, number: int, state: Any, metrics: Mapping[str, Any] | None, progress: Progress
    ) -> tuple[Callable[[], Contents], Callable[[Contents], None]]:
        """The two halves of a save: what must see the live state, and what may run in the background."""
        path = self._place(number)
        new = Step(operator.index(number), path, b"", 0, sequence=0, metrics=_numbers(metrics))
        metadata = copy.deepcopy(dict(self._metadata or {}))

        def collect() -> Contents:
            with about(path):
                return shares.collect(state, self._select, metadata, self._sharded, lambda: self._check(new))

        def write(contents: Contents) -> None:
            with about(path):
                if isinstance(contents, shares.Share):
                    writing.take_part(contents, self._site(new, self._options, progress), lead)
                else:
                    lead(contents)

        def lead(contents: Contents) -> None:
            self._directory.make_directory()
            with commit.locked(self._directory) as alone:
                commit.clear_leftovers(self._directory)
                try:
                    self._write(new, contents, metadata, progress)
                finally:
                    if alone:  # else the interrupted save has data files that no root names yet
                        increments.sweep(self._directory, self._scanner.scan())

        return collect, write

    def _site(self, step: Step, options: Options, progress: Progress) -> writing.Site:
        return writing.Site(step.path, increments.stem(step), options, progress, self._reuser)

    def _check(self, new: Step) -> None:
        policy, found = self._policy, self._scanner.scan()
        if new.path.exists() and new.number not in (step.number for step in found if step.replaceable):
            raise FileExistsError(
                errno.EEXIST, "History did not write this file, so it will not replace it", new.path.name
            )
        loss = policy.loss(new.metrics)
        for old in policy.ranked(found):
            if old.number == new.number and (loss is None or loss > (policy.loss(old.metrics) or 0)):
                problem = "A best step would be replaced by a worse one; use another number, or delete it first"
                raise FileExistsError(errno.EEXIST, problem, new.path.name)
        if policy.best and new.metrics and not any(policy.best[0] in step.metrics for step in (new, *found)):
            warnings.warn(f"keep_best uses {policy.best[0]!r}, and the metrics are {list(new.metrics)}", stacklevel=6)

    def _write(self, new: Step, contents: Contents, metadata: dict[Any, Any], progress: Progress) -> None:
        found = self._scanner.scan()
        record = {steps.KEY: steps.record(new.number, new.metrics, found)}
        contents = dataclasses.replace(contents, metadata=saving.erase_metadata(metadata | record))
        others = [step for step in found if step.number != new.number]
        dropped = self._policy.dropped([*others, new])
        # Whatever the options say, an old step goes only for one that would survive a power cut.
        options = dataclasses.replace(self._options, durable=True) if dropped else self._options
        base = next((step for step in reversed(found) if step.sequence is not None), None)
        kept = [step for step in others if not any(step is gone for gone in dropped)]
        if isinstance(contents, shares.Share):
            site = self._site(new, options, progress)
            writing.lead(contents, site, base.path.basename if base else None, increments.usage(kept))
        elif self._reuser is None:
            saving.write(new.path, contents, options, progress)
        else:
            increments.write(new, contents, options, progress, reuser=self._reuser, base=base, kept=kept)
        if dropped and not self._options.durable:
            for name in self._scanner.scan()[-1].usage:
                self._directory.join(name).sync()
        for step in dropped:
            step.path.remove()
        if any(step.usage for step in dropped):
            self._directory.sync()  # or a power cut could bring a root back without its data files


def _numbers(metrics: Mapping[str, Any] | None) -> dict[str, float]:
    if not isinstance(metrics, Mapping | None):
        raise TypeError(f"metrics must be like {{'loss': 0.5}}, not {type(metrics).__name__}")
    numbers = {}
    for name, value in (metrics or {}).items():
        try:
            numbers[name] = float(value.item() if hasattr(value, "item") else value)
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(f"the metric {name!r} must be one number, not {type(value).__name__}") from None
    return numbers


def _is_sound(step: Step) -> bool:
    try:
        loading.verify(step.path)
    except (CorruptFileError, FileNotFoundError):
        return False
    return True
