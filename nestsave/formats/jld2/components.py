"""Cut a ComponentArray's flat vector into its named components, as views."""

from typing import Any

from nestsave.errors import UnsupportedTypeError
from nestsave.formats.unwinding import Call, each, unwind
from nestsave.packing import require
from nestsave.tensors.dtypes import Array
from nestsave.tree.records import record

NAMED_TUPLE = "NamedTuple"


def components(vector: Array, axis: Any) -> Any:
    """An axis is a record with the name of its Julia type, and that type's parameters as its fields."""
    return unwind(_shaped(vector, axis))


def _shaped(vector: Array, axis: Any) -> Call:
    kind = type(axis).__name__
    if kind in ("ShapedAxis", "Shaped1DAxis"):
        return vector.reshape(axis[0], order="F") if len(vector) or len(axis[0]) > 1 else record(NAMED_TUPLE, ())()
    if kind == "PartitionedAxis":
        return (yield each(_shaped(part, axis[2]) for part in vector.reshape(-1, axis[0])))
    if kind != "Axis":
        raise UnsupportedTypeError(f"it is a ComponentArray with a {kind}; save NamedTuple(array) instead")
    places = axis[0]
    if not places and len(vector):
        return vector
    members, used = [], 0
    for place in places:
        span, inner = (place[0], place[2]) if type(place).__name__ == "ViewAxis" else (place, None)
        start, stop = (span, span) if type(span) is int else (span.start, span.stop)
        part = vector[start - 1 : stop] if stop >= start else vector[:0]
        require(not len(part) or start - 1 == used, "its components do not follow one another")
        used += max(stop - start + 1, 0)
        if inner is not None:
            members.append((yield _shaped(part, inner)))
        else:
            # A layer without parameters has an empty range.
            members.append(part.reshape(()) if type(span) is int else part if len(part) else record(NAMED_TUPLE, ())())
    require(used == len(vector), "its components do not cover its vector")
    return record(NAMED_TUPLE, type(places)._fields)(*members)
