"""Strings and bytes that are too long for a node, stored as vectors of bytes."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import Source

LONG = 1 << 20
_MAKERS: dict[str, Any] = {"str": lambda data: str(data, errors="surrogatepass"), "bytearray": bytearray}


def variant(tensor: str | bytes | bytearray) -> str:
    return type(tensor).__name__


def identities(tensors: list[Any]) -> list[Hashable]:
    return list(map(id, tensors))


def sources(tensors: list[Any]) -> list[Source]:
    data = (value.encode(errors="surrogatepass") if isinstance(value, str) else value for value in tensors)
    return [np.frombuffer(value, np.uint8) for value in data]


def holds(dtype: DType) -> bool:
    return dtype == np.uint8


def device(wanted: Any) -> None:
    return None


def from_host(arrays: list[Array], place: None) -> list[Any]:
    return arrays


def dress(arrays: list[Array], variant: str) -> list[Any]:
    make = _MAKERS.get(variant, bytes)
    made = {key: make(array.data) for key, array in dict(zip(map(id, arrays), arrays)).items()}
    return [made[id(array)] for array in arrays]
