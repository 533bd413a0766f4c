"""The checkpoints of one training run."""

from nestsave.history.history import History

__all__ = ["History"]
