"""Each way to write a checkpoint, behind one interface, for the tests that break a save."""

import functools
import os
from pathlib import Path

import numpy as np
from support import assert_same, weights

import nestsave
from nestsave.opening import opened
from nestsave.store.reader import Reader

_weights = functools.cache(weights)


class File:
    """Saves numbered versions of a state into a folder of its own. Only a part changes between versions."""

    def __init__(self, root, name="state.nest", count=3000, **options):
        self.root, self.folder, self._count, self.options = Path(root), Path(root) / "folder", count, options
        self.path = self.folder / name
        self.folder.mkdir(exist_ok=True)

    def state(self, version):
        return {"fixed": _weights(self._count), "moving": _weights(self._count) + version, "n": np.array([version])}

    def saver(self, version):
        """The call that saves a version, with all that it needs made beforehand."""
        return functools.partial(nestsave.save, self.path, self.state(version), **self.options)

    def version(self):
        """The version that a reader sees, having checked that it is whole."""
        return self.version_in(self.path)

    def version_in(self, path):
        nestsave.verify(path)
        state = nestsave.load(path)
        assert_same(state, self.state(version := int(state["n"][0])))
        return version

    def names(self):
        return set(os.listdir(self.folder))

    def leftovers(self):
        return self.names() - {self.path.name}

    def unnamed_by(self, roots):
        names = self.names()
        for root in roots:
            with Reader(root) as reader:
                names -= {root.name, *(data.name for data in reader.index.files)}
        return names


class Steps(File):
    def saver(self, version):
        history = nestsave.History(self.folder, keep_last=2, **self.options)
        return functools.partial(history.save, version, self.state(version))

    def version(self):
        history = nestsave.History(self.folder)
        assert [self.version_in(history.path(step)) for step in history.steps()] == history.steps()
        return history.latest()

    def leftovers(self):
        history = nestsave.History(self.folder)
        return self.unnamed_by(map(history.path, history.steps()[-2:]))


class Sharded(File):
    def saver(self, version):
        return functools.partial(nestsave.save_sharded, self.folder, self.state(version))

    def version(self):
        return self.version_in(self.folder)

    def leftovers(self):
        return self.unnamed_by([self.folder / "root.nest"])


class Converted(File):
    def saver(self, version):
        nestsave.save(source := self.root / "source.nest", self.state(version), durable=False)
        return functools.partial(nestsave.convert, source, self.path, **self.options)

    def version(self):
        with opened(self.path) as found:
            if found.format == "nestsave":
                return self.version_in(self.path)
        nestsave.convert(self.path, back := self.root / "back.nest", durable=False)
        state = nestsave.load(back, to="numpy")
        assert_same(dict(sorted(state.items())), self.state(version := int(state["n"][0])))
        return version


SCENARIOS = {
    "plain": File,
    "threaded": functools.partial(File, count=600_000, durable=False),
    "compressed": functools.partial(File, count=300_000, compression="zstd"),
    "direct": functools.partial(File, count=1_100_000),
    "history": Steps,
    "incremental": functools.partial(Steps, count=20_000, incremental=True),
    "sharded": Sharded,
    "convert": Converted,
    **{f"convert to {kind}": functools.partial(Converted, name=f"out.{kind}") for kind in ("safetensors", "npz", "h5")},
}
