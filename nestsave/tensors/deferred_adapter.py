"""Tensors that nestsave itself streams from somewhere else. They are only ever saved."""

from collections.abc import Hashable

from nestsave.tensors.source import Deferred, Source


def variant(tensor: Deferred) -> str:
    return tensor.variant


def identities(tensors: list[Deferred]) -> list[Hashable]:
    return list(map(id, tensors))


def sources(tensors: list[Deferred]) -> list[Source]:
    return list(tensors)
