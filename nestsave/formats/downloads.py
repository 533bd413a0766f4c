"""Copy a checkpoint in another format from a URL to scratch space, since its parser needs a local file."""

import json
import tempfile
from contextlib import ExitStack, suppress

from nestsave.progress import metered
from nestsave.store import identify
from nestsave.store.local import Place
from nestsave.store.ranges import ReplacedError
from nestsave.store.transfers import download
from nestsave.store.urls import Url


def local_path(place: Place, format_name: str, resources: ExitStack) -> str:
    """A copy lasts for as long as `resources`."""
    if not isinstance(place, Url):
        return place.path
    scratch = Place(resources.enter_context(tempfile.TemporaryDirectory(prefix="nestsave-")))
    with metered(None, "Downloading") as meter:

        def copy(url: Url) -> Place:
            before, local = url.status(), scratch.join(url.basename)
            download(url, local.path, before.size, meter)
            if url.status() != before:
                raise ReplacedError(url)
            return local

        if place.is_directory():
            place = place.join(identify.only_safetensors_in(place))
        first = copy(place)
        for name in _shards(first) if format_name == identify.SAFETENSORS else ():
            with suppress(FileNotFoundError):  # the reader names its tensors
                copy(place.parent().join(name))
    return first.path


def _shards(index: Place) -> set[str]:
    """The reader explains whatever is wrong with an index."""
    if not identify.is_safetensors(index.fetch(0, 16)):
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError), open(index, "rb") as file:
            names = json.load(file)["weight_map"].values()
            return {name for name in names if name.endswith(".safetensors") and not set(name) & set("/\\:?#\0")}
    return set()
