"""Which steps to keep."""

import math
import operator
from dataclasses import dataclass

from nestsave.history.steps import Step


@dataclass(frozen=True)
class Policy:
    last: int | None
    best: tuple[str, str, int] | None
    every: int | None

    def __post_init__(self) -> None:
        is_triple = isinstance(self.best, tuple | list) and len(self.best) == 3
        if self.best is not None and not (is_triple and self.best[1] in ("min", "max")):
            raise ValueError(f"keep_best must be like ('val_loss', 'min', 3), not {self.best!r}")
        counts = {"keep_last": self.last, "keep_best's count": self.best and self.best[2], "keep_every": self.every}
        for name, count in counts.items():
            if count is not None and operator.index(count) < 1:
                raise ValueError(f"{name} must be at least 1, not {count}")

    def loss(self, metrics: dict[str, float]) -> float | None:
        """Lower is better. None for a step that cannot be best."""
        if self.best is None or math.isnan(value := metrics.get(self.best[0], math.nan)):
            return None
        return value if self.best[1] == "min" else -value

    def ranked(self, steps: list[Step]) -> list[Step]:
        """The best steps that are kept, best first. Of two equal ones, the earlier wins."""
        losses = {step.number: loss for step in steps if (loss := self.loss(step.metrics)) is not None}
        candidates = (step for step in steps if step.number in losses)
        return sorted(candidates, key=lambda step: losses[step.number])[: self.best[2] if self.best else 0]

    def dropped(self, steps: list[Step]) -> list[Step]:
        """`steps` are oldest first. One that cannot be read is never dropped, and fills no place."""
        if (self.last, self.best, self.every) == (None, None, None):
            return []
        readable = [step for step in steps if step.sequence is not None]
        kept = {step.number for step in (*readable[-(self.last or 1) :], *self.ranked(readable))}
        return [step for step in readable if step.number not in kept and (not self.every or step.number % self.every)]
