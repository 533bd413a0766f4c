"""Name each tensor's dataset after its path, where HDF5 can hold that name."""

from nestsave.tensors import dtypes
from nestsave.tensors.dtypes import DType

LONGEST = 512
DEEPEST = 32
MOST = 16  # names for one tied tensor


class Names:
    def __init__(self) -> None:
        self._datasets: set[str] = set()
        self._groups: set[str] = set()
        self._pools: set[str] = set()

    def of_tensor(self, number: int, paths: tuple[str, ...]) -> list[bytes]:
        """The dataset's name, then one more for each other path that is tied to it."""
        names = [f"tensors/{path}" for path in paths if self._take(path)] or [f"tensors/#{number}"]
        return [name.encode() for name in names]

    def of_pool(self, dtype: DType) -> list[bytes]:
        label = dtypes.label(dtype)
        name = label if dtypes.named(label) is not None and label not in self._pools else f"#{len(self._pools)}"
        self._pools.add(name)
        return [f"pool/{name}".encode()]

    def _take(self, path: str) -> bool:
        if len(path) > LONGEST or path.startswith("#") or not path.isprintable():
            return False
        steps = path.split("/")
        if len(steps) > DEEPEST or "" in steps or "." in steps or ".." in steps:
            return False
        groups = ["/".join(steps[:count]) for count in range(1, len(steps))]
        if path in self._datasets or path in self._groups or not self._datasets.isdisjoint(groups):
            return False
        self._datasets.add(path)
        self._groups.update(groups)
        return True
