"""Julia's JLD2: `Flux.state`, Lux's `(ps, st)`, and whatever else is made of arrays, tuples, dicts and structs."""

import re
from contextlib import ExitStack

from nestsave.errors import CorruptFileError, UnsupportedTypeError
from nestsave.formats import streams
from nestsave.formats.interface import AGAIN, Imported, decoding, is_unreadable
from nestsave.formats.jld2.container import Container
from nestsave.formats.jld2.julia import Decoder
from nestsave.formats.unwinding import unwind
from nestsave.store import identify

_VERSIONS = ("0.1", "0.2")


def read(path: str, resources: ExitStack) -> Imported:
    with decoding(identify.JLD2):
        data = streams.mapped(path)
        container = Container(data)
        version = re.search(r"version (\d+\.\d+)|$", data[:64].decode("latin-1"))
        if version is None or version[1] not in _VERSIONS:
            raise UnsupportedTypeError(
                f"it has JLD2 format {version and version[1]}, and this release reads {' and '.join(_VERSIONS)};"
                " upgrade it"
            )
        state = unwind(Decoder(container).value(container.root))
    if is_unreadable(state):
        raise CorruptFileError(f"its list of entries cannot be read ({state.payload}); {AGAIN}")
    return Imported(state)
