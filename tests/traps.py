"""Point each type of a file at code that must not run. Audit hooks are for good, so this needs its own process."""

import argparse
import collections
import contextlib
import dataclasses
import enum
import functools
import json
import sys
import types
from pathlib import Path

import numpy as np
from click.testing import CliRunner
from support import forge

import nestsave
from nestsave.cli import main as command

sprung = []
WATCHED = ("os.system", "os.exec", "os.posix_spawn", "os.fork", "subprocess.", "socket.", "pickle.", "builtins.input")
HOOKS = "new init post_init setattr setstate setitem set_name getattr call hash eq iter len repr reduce_ex".split()


def spring(*_, **__):
    sprung.append("".join(f"{sys._getframe(up).f_code.co_qualname} < " for up in (1, 2, 3)))


def armed(cls, hooks=HOOKS):
    for name in hooks:
        setattr(cls, f"__{name}__", spring)
    return cls


class Meta(type):
    __call__ = __getattr__ = __instancecheck__ = spring


def trap_module():
    """Classes that fit the saved ones, so that they are built. Only the program's own use of one may run its code."""
    trap, building = types.ModuleType("trap"), HOOKS[: HOOKS.index("getattr")]
    trap.__getattr__ = trap.function = spring
    trap.Data = armed(dataclasses.make_dataclass("Data", ["a"]))
    trap.Tuple = armed(collections.namedtuple("Tuple", "a"), building)
    trap.Dict = armed(type("Dict", (dict,), {"update": spring}))
    trap.Space = armed(type("Space", (argparse.Namespace,), {"a": property(spring, spring)}))
    trap.Partial = armed(type("Partial", (functools.partial,), {}))
    trap.Dying = dataclasses.make_dataclass("Dying", ["a"], namespace={"__del__": spring})
    trap.WithMeta = Meta("WithMeta", (argparse.Namespace,), {})
    trap.Enum = enum.Enum("Enum", "OTHER")
    trap.Enum._missing_ = classmethod(spring)
    return trap


@dataclasses.dataclass
class Data:
    a: object


class Dict(dict):
    pass


class Registered:
    pass


Tuple = collections.namedtuple("Tuple", "a")
Mode = enum.Enum("Mode", "ON")


def states():
    nestsave.register(Registered, to_state=lambda _: "exit 1", from_state=lambda _: Registered())
    yield from (Data("exit 1"), Tuple("exit 1"), Dict(a="exit 1"), argparse.Namespace(a="exit 1"), Registered())
    yield from (Mode.ON, {Mode.ON: 1}, functools.partial(print, "exit 1"), collections.defaultdict(list), print, int)
    yield from (np.ones(1), np.float32, Path("exit 1"))


def rename(name, nodes):
    """Put the name in the place of each string that names a class or a function."""
    pending = [nodes]
    while pending:
        table = pending.pop()
        for key, value in table.items() if isinstance(table, dict) else enumerate(table):
            if isinstance(value, list | dict):
                pending.append(value)
            elif value in ("builtins.print", "list", "int", "float32", "traps:Mode"):
                table[key] = name


def retype(name, column, schema):
    for entry in schema[1:]:
        entry[column] = name


def read_in_every_way(path):
    for arguments in (["inspect", path], ["diff", path, path], ["convert", "--force", path, f"{path}.nest"]):
        CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)
    with contextlib.suppress(nestsave.NestsaveError), nestsave.open(path) as file:
        file.values()
    try:
        nestsave.load(path)
    except nestsave.NestsaveError:
        return "refused"
    return "loaded"


def main(folder):
    path, counts, trap = Path(folder) / "state.nest", collections.Counter(), trap_module()
    Path(folder, "unimported.py").write_text("class Data: pass")
    sys.path.append(folder)
    sys.modules["trap"] = trap
    names = [
        "os:system",
        "os.system",
        "subprocess:Popen",
        "builtins:eval",
        "unimported:Data",
        "unimported",
    ]
    names += [f"trap:{name}" for name in (*vars(trap), "lazy") if not name.startswith("_")]
    originals = []
    for state in states():
        nestsave.save(path, [state], durable=False)
        originals.append(path.read_bytes())
        read_in_every_way(path)  # all that nestsave itself imports late
    modules = set(sys.modules)
    sys.addaudithook(lambda event, _: event.startswith(WATCHED) and sprung.append(event))
    for original in originals:
        for name in names:
            path.write_bytes(original)
            column = 1 if name == "unimported" else 2  # a tensor's kind is the name of its library
            forge(path, schema=functools.partial(retype, name, column))
            counts[read_in_every_way(path)] += 1
            path.write_bytes(original)
            forge(path, nodes=functools.partial(rename, name))
            counts[read_in_every_way(path)] += 1
            imported = {module.partition(".")[0] for module in sys.modules.keys() - modules}
            assert not sprung and imported <= {"numpy"}, (name, sprung, imported)  # NumPy loads its own parts late
    print(json.dumps(counts))
