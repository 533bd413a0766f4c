"""Tell whether a user means a local path or a URL."""

import os
import re
from collections.abc import Mapping
from typing import Any

from nestsave.store.local import Place

StorageOptions = Mapping[str, Any] | None

_URL = re.compile(r"(\w+::)*[A-Za-z][\w+.-]+://")
_FLATTENED_URL = re.compile(r"(s3a?|gc?s|az|abfss?|https?|hf|memory):[/\\]")


def of(path: str | os.PathLike[str], storage_options: StorageOptions = None) -> Place:
    """The place that a user means. A place stays as it is, and a local path has no use for the options."""
    if storage_options is not None and not isinstance(storage_options, Mapping):
        raise TypeError(f"storage_options must be a mapping, not {type(storage_options).__name__}")
    if type(path) is not str and Place in type(path).__mro__:  # `isinstance` would ask the slow ABC machinery
        return path  # type: ignore[return-value]
    name = os.fsdecode(path)
    if ":" not in name:
        return Place(name)
    if name.startswith("file://"):
        return Place(name.removeprefix("file://"))
    if _URL.match(name):
        from nestsave.store.urls import Url

        return Url(name, storage_options or {})
    if not isinstance(path, str) and (match := _FLATTENED_URL.match(name)):
        raise ValueError(
            f"pathlib has turned {match[1]}:// into {match[0]}, which is a local path; give a URL as a str"
        )
    return Place(name)
