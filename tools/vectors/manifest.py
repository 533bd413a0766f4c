"""The list of vectors and the hashes of their files. It only grows."""

import hashlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

NAME = "manifest.json"


class Made(NamedTuple):
    """What a recipe gives: its files by name, and the facts of each that is a vector.

    A recipe `valid/x` puts `root.nest` at `valid/x.nest` if it has no other files than that and its twin, `root.json`.
    Otherwise its files go into the folder `valid/x`.
    """

    files: dict[str, bytes]
    vectors: dict[str, dict[str, Any]]


Recipe = Callable[[], Made]


def read(folder: Path) -> dict[str, Any]:
    return json.loads((folder / NAME).read_bytes()) if (folder / NAME).exists() else {"vectors": {}, "sha256": {}}


def missing(folder: Path, recipes: Iterable[str]) -> list[str]:
    made = {"/".join(file.removesuffix(".nest").split("/")[:2]) for file in read(folder)["vectors"]}
    return [name for name in recipes if name not in made]


def add(folder: Path, name: str, made: Made) -> None:
    is_single = made.files.keys() <= {"root.nest", "root.json"}
    paths = {file: name + file.removeprefix("root") if is_single else f"{name}/{file}" for file in made.files}
    for file, data in made.files.items():
        if (path := folder / paths[file]).exists() and path.read_bytes() != data:
            raise SystemExit(f"{paths[file]} is there with other contents; give the recipe a new name")
    manifest = read(folder)
    for file, data in made.files.items():
        if not (path := folder / paths[file]).exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data)
        manifest["sha256"].setdefault(paths[file], hashlib.sha256(data).hexdigest())
    manifest["vectors"] |= {paths[file]: facts for file, facts in made.vectors.items()}
    tables = (
        f'"{table}": {{\n' + ",\n".join(f'"{path}": {json.dumps(value)}' for path, value in rows.items()) + "\n}"
        for table, rows in manifest.items()
    )
    (folder / NAME).write_bytes(("{" + ",\n".join(tables) + "}\n").encode())


def problems(folder: Path) -> list[str]:
    listed = read(folder)["sha256"]
    found = {
        path.relative_to(folder).as_posix(): hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.glob("*/**/*")
        if path.is_file()
    }
    return [
        *(f"{path} is gone; restore it from git" for path in listed if path not in found),
        *(f"{path} has changed; restore it from git" for path in listed if found.get(path) not in (None, listed[path])),
        *(f"{path} is not in the manifest" for path in found if path not in listed),
    ]
