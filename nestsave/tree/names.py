"""Names: paths in which a dot separates steps as a slash does, so that flat and nested forms agree.

A name is a number, so that a deep tree costs no more than a wide one until its paths are printed.
"""

from nestsave.tree import paths
from nestsave.tree.nodes import Tree
from nestsave.tree.paths import NO_STEP, Paths

ROOT = 0


class Names:
    def __init__(self) -> None:
        self.parents, self.steps, self.depths = [ROOT], [""], [0]
        self._numbers: dict[tuple[int, str], int] = {}

    def below(self, name: int, path: str) -> int:
        for step in path.replace(".", "/").split("/"):
            parent, name = name, self._numbers.setdefault((name, step), len(self.steps))
            if name == len(self.steps):
                self.parents.append(parent)
                self.steps.append(step)
                self.depths.append(self.depths[parent] + 1)
        return name

    def parse(self, path: str) -> int:
        return self.below(ROOT, path) if path else ROOT

    def find(self, path: str) -> int | None:
        """Like `parse`, for a name that exists already."""
        name: int | None = ROOT
        for step in path.replace(".", "/").split("/") if path else ():
            name = None if name is None else self._numbers.get((name, step))
        return name

    def text(self, name: int) -> str:
        steps = []
        while name:
            steps.append(self.steps[name])
            name = self.parents[name]
        return "/".join(reversed(steps))

    def above(self, name: int, depth: int) -> int:
        """A name's first `depth` steps."""
        while name and self.depths[name] > depth:
            name = self.parents[name]
        return name

    def mark_above(self, name: int, marked: set[int]) -> None:
        """Add a name and all that lead to it."""
        while name not in marked:
            marked.add(name)
            name = self.parents[name]

    def of_nodes(self, tree: Tree) -> list[int]:
        found, finder = [ROOT] * len(tree.types), Paths(tree)
        skipped = 0
        for node in tree.containers:
            if node < skipped or node in tree.bookkeeping:
                skipped = max(skipped, tree.ends[node])
                continue
            name = found[node]
            for step, child in zip(finder.steps(node), tree.children(node)):
                found[child] = name if step is NO_STEP else self.below(name, paths.text(step))
        return found
