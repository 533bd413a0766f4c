"""Write a JSON twin, as spec/vectors/README.md defines it. It shares no code with the reader that twins check."""

import json
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest


class Node(NamedTuple):
    core: str
    kind: str
    name: str = ""
    payload: Any = None
    fields: Sequence[str] = ()
    attributes: Sequence[str] = ()


class Tensor(NamedTuple):
    dtype: Any
    shape: Sequence[int]
    data: bytes


def _value(value: Any) -> Any:
    match value:
        case int() if not -(2**53) < value < 2**53:
            return {"int": f"{value:x}"}
        case float():
            return {"float": f"{struct.unpack('<Q', struct.pack('<d', value))[0]:016x}"}
        case bytes():
            return {"bytes": value.hex()}
        case str() if any(0xD800 <= ord(character) <= 0xDFFF for character in value):
            return {"string": value.encode(errors="surrogatepass").hex()}
        case dict():
            return {"map": _value(sorted(value.items()))}
        case list() | tuple():
            return [_value(inner) for inner in value]
    return value


def _dtype(dtype: Any) -> Any:
    if isinstance(dtype, str):
        return dtype
    if "base" in dtype:
        return {"base": _dtype(dtype["base"]), "shape": _value(dtype["shape"])}
    return dtype | {"fields": [[_value(name), _dtype(inner), *_value(rest)] for name, inner, *rest in dtype["fields"]]}


def _tensor(tensor: Tensor) -> dict[str, Any]:
    content = {"checksum": xxh3_128_hexdigest(tensor.data)} if len(tensor.data) > 256 else {"bytes": tensor.data.hex()}
    return {"dtype": _dtype(tensor.dtype), "shape": _value(tensor.shape), **content}


def encode(state: Sequence[Node], metadata: Sequence[Node], tensors: dict[int, Tensor]) -> bytes:
    """`tensors` has each row that a node names. The text has a line for each node and each tensor."""
    rows = list(dict.fromkeys(node.payload for node in state if node.core == "tensor"))

    def flat(node: Node) -> Any:
        if node.core in ("record", "box"):
            return _value([*node[:3], [node.fields, node.attributes]])
        return _value([*node[:3], rows.index(node.payload) if node.core == "tensor" else node.payload])

    parts = {
        "state": [flat(node) for node in state],
        "metadata": [flat(node) for node in metadata],
        "tensors": [_tensor(tensors[row]) for row in rows],
    }
    arrays = (f'"{name}": [\n' + ",\n".join(map(json.dumps, lines)) + "\n]" for name, lines in parts.items())
    return ("{" + ",\n".join(arrays) + "}\n").encode()
