"""Rebuild Julia's values from a JLD2 container. Fields that hold no data are absent there, and come from the types."""

import functools
import math
import string
from typing import Any, NamedTuple

import numpy as np

from nestsave.errors import UnsupportedTypeError
from nestsave.formats import streams
from nestsave.formats.interface import cause, damaged, is_unreadable, unsupported
from nestsave.formats.jld2 import container as hdf5
from nestsave.formats.jld2.components import NAMED_TUPLE, components
from nestsave.formats.jld2.container import Container, Data, Datatype, Object
from nestsave.formats.unwinding import Call, each
from nestsave.packing import require
from nestsave.tensors import dtypes, source
from nestsave.tensors.dtypes import DType
from nestsave.tensors.source import Deferred
from nestsave.tree.nodes import SCALARS
from nestsave.tree.records import record

# A tree repeats what a file shares or only counts, so a small file could otherwise stand for any number of nodes.
_FREE_NODES = 500_000  # in a whole file, beside one for each of its bytes
_FEW_NODES = 64
_BASE_62 = string.digits + string.ascii_uppercase + string.ascii_lowercase
_TUPLES = ("Tuple", "NTuple")
_AS_PYTHON = ("bool", "int64", "float64", "complex128")


class JuliaType(NamedTuple):
    name: str = ""
    parameters: tuple[int, ...] = ()  # addresses

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]


def _addresses(data: memoryview) -> tuple[int, ...]:
    return tuple(np.frombuffer(data, "<u8").tolist())


def _text(data: memoryview) -> str:
    return str(data, "utf-8", "surrogateescape")


class Decoder:
    """Its methods that return a `Call` are for `unwind`."""

    def __init__(self, container: Container) -> None:
        self._container = container
        self._values: dict[int, tuple[Any, int]] = {}  # by address: a value, and its number of nodes
        self._ghosts: dict[JuliaType, tuple[Any, int]] = {}
        self._nodes = 0
        self._spare_nodes = _FREE_NODES + container.nbytes
        self._type_of = functools.cache(self._attribute_type)
        self._fields = functools.cache(self._declared_fields)

    def value(self, address: int) -> Call:
        """The value that a reference leads to. Equal addresses give one object, which keeps ties."""
        if not address:  # #undef
            return None
        return (yield self._once(self._values, address, self._object(address)))

    def _once(self, known: dict[Any, tuple[Any, int]], key: Any, call: Call) -> Call:
        if key in known:
            value, nodes = known[key]
            if not self._afford(nodes):
                return unsupported("it repeats a structure that is too large to be repeated in a tree")
            self._nodes += nodes
            return value
        known[key] = unsupported("it refers to a value that contains it, and a tree has no cycles"), 1
        before, self._nodes = self._nodes, self._nodes + 1
        try:
            value = yield call
        except UnsupportedTypeError as error:
            value = unsupported(cause(error))
        except MemoryError:
            raise
        except Exception as error:  # whatever else goes wrong, the cause is that this value is not valid
            value = damaged(cause(error))
        known[key] = value, self._nodes - before
        return value

    def _afford(self, nodes: int) -> bool:
        """Whether the tree may have this many more nodes that take no room in the file."""
        if nodes > _FEW_NODES:
            if nodes > self._spare_nodes:
                return False
            self._spare_nodes -= nodes
        return True

    def _object(self, address: int) -> Call:
        found = self._container.object(address)
        if found.is_datatype:
            return self._type_of(address).name
        if found.is_dataset:
            return (yield self._dataset(found))
        members = {}
        for name, target in found.links.items():
            if target is None:
                members[name] = unsupported("it is a soft or external link, which is not followed")
            elif name != "_types" or address != self._container.root:
                members[name] = yield self.value(target)
        return members

    def _dataset(self, dataset: Object) -> Call:
        data = self._container.data(dataset)
        shape = data.shape
        if (dimensions := self._container.attribute(dataset, "dimensions")) is not None:
            shape = _addresses(dimensions.decoded())
        elif not shape:
            return (yield self._element(data.datatype, data.decoded()))
        count, dtype = math.prod(shape), self._dtype(data.datatype)
        if dtype is not None:
            require(count * dtype.itemsize == data.nbytes, "its data does not fit its shape")
            return _array(data, dtype, shape)
        if data.nbytes:
            members = yield each(self._element(data.datatype, element) for element in data.elements())
        else:
            require(self._afford(math.prod(filter(None, shape))), "it claims too many elements")
            members = yield each(self._element(data.datatype, data.stored) for _ in range(count))
        return np.fromiter(members, object, count).reshape(shape).T.tolist()

    def _dtype(self, datatype: Datatype) -> DType | None:
        """The dtype of a plain number."""
        kind, bits = datatype.kind, 8 * datatype.size
        name = self._type_of(datatype.address).short_name
        if name == "BFloat16" and bits == 16:
            return dtypes.named("bfloat16")
        if kind in (hdf5.INTEGER, hdf5.FLOAT) and datatype.bits & 1:
            raise UnsupportedTypeError("it was written on a big-endian machine")
        if kind == hdf5.INTEGER:
            return dtypes.named(f"{'' if datatype.bits & 8 else 'u'}int{bits}")
        if kind == hdf5.FLOAT:
            return dtypes.named(f"float{bits}")
        if kind == hdf5.BITFIELD and bits == 8:
            return dtypes.named("bool")
        if name == "Complex" and bits >= 64 and [member.kind for *_, member in datatype.members] == [hdf5.FLOAT] * 2:
            return dtypes.named(f"complex{bits}")
        return None

    def _element(self, datatype: Datatype, data: memoryview) -> Call:
        self._nodes += 1
        kind, julia = datatype.kind, self._type_of(datatype.address)
        if not len(data):
            return "" if kind == hdf5.STRING else (yield self._ghost(julia))
        if (dtype := self._dtype(datatype)) is not None:
            number = np.frombuffer(data, dtypes.real(dtype))[0]
            return number.item() if dtype.name in _AS_PYTHON else number
        if kind == hdf5.REFERENCE:
            return _restored(julia, (yield self.value(*_addresses(data))))
        if kind == hdf5.STRING:
            return _restored(julia, _text(data))
        if kind == hdf5.VARIABLE and datatype.bits & 15 == 1:
            return _restored(julia, _text(self._container.variable(data)))
        if kind == hdf5.VARIABLE:
            base = datatype.members[0][2]
            items = self._container.variable(data, base.size)
            elements = Data(base, (len(items) // base.size,), items).elements()
            return (yield each(self._element(base, element) for element in elements))
        if kind != hdf5.COMPOUND:
            return _primitive(datatype, julia, data)
        if julia.name == "Core.DataType":
            return self._parse_type(data).name
        return (yield self._structure(datatype, julia, data))

    def _structure(self, datatype: Datatype, julia: JuliaType, data: memoryview) -> Call:
        fields: dict[str, Any] = {}
        present = {name: (offset, member) for name, offset, member in datatype.members}
        for name, address in (self._fields(datatype.address) or dict.fromkeys(present, 0)).items():
            if name in present:
                offset, member = present[name]
                member = self._container.committed(address) if address else member
                fields[name] = yield self._element(member, data[offset : offset + member.size])
            else:
                fields[name] = (yield self._ghost(self._type_of(address))) if address else None
        require(present.keys() <= fields.keys(), "its fields do not match its type")
        return (yield self._assemble(julia, fields))

    def _declared_fields(self, address: int) -> dict[str, int]:
        """A structure's fields, each with the address of its committed datatype, or 0."""
        if not address:
            return {}
        attribute = functools.partial(self._container.attribute, self._container.object(address))
        names = [name for name, *_ in self._container.committed(address).members]
        if (listed := attribute("field_names")) is not None:
            names = [_text(self._container.variable(element)) for element in listed.elements()]
        types = attribute("field_types") or attribute("field_datatypes")
        return dict(zip(names, _addresses(types.decoded()) if types else [0] * len(names), strict=True))

    def _assemble(self, julia: JuliaType, fields: dict[str, Any]) -> Call:
        name = julia.short_name
        if name in _TUPLES:
            types = yield self._tuple_types(julia)
            return tuple((yield self._filled(fields, [str(at + 1) for at in range(len(types))], types)))
        if julia.name == "Core.NamedTuple":
            names, types = yield each(map(self._parameter, julia.parameters))
            members = yield self._filled(fields, names, (yield self._tuple_types(types)))
            return record(NAMED_TUPLE, names)(*members)
        if name == "UntypedNamedTuple":
            parts = [fields.get("names", ()), fields.get("fields", ())]
            return next(filter(is_unreadable, parts), None) or record(NAMED_TUPLE, parts[0])(*parts[1])
        if julia.name == "Base.RefValue" and "x" in fields:
            return fields["x"]
        if name in ("InlineUnionEl", "Union") and "mask" in fields:  # an element of a union of two plain types
            return fields.get("t2" if fields["mask"] else "t1")
        if list(fields) == ["kvvec"]:
            return _dictionary(fields["kvvec"])
        if julia.name == "Base.Pair":
            return record(name, "first second")(*(yield self._filled(fields, ["first", "second"], julia.parameters)))
        if julia.name == "Base.BitArray":
            bits = np.unpackbits(dtypes.as_bytes(source.whole(fields["chunks"])), bitorder="little")[: fields["len"]]
            return bits.view(bool).reshape(fields["dims"] if len(fields["dims"]) > 1 else -1, order="F")
        if julia.name == "ComponentArrays.ComponentArray" and isinstance(fields["data"], np.ndarray | Deferred):
            axes = yield self._ghost((yield self._parameter(julia.parameters[3])))
            if len(axes) == 1:
                return components(source.whole(fields["data"]), axes[0])
            fields = fields | {"axes": axes}
        return record(name or "Struct", fields)(*fields.values())

    def _filled(self, fields: dict[str, Any], names: Any, types: tuple[int, ...]) -> Call:
        """Only the types of absent fields are read. Others can be unions or cyclic, and are of no use."""
        require(len(names) == len(types) and set(names).issuperset(fields), "its fields do not match its type")
        members = []
        for name, address in zip(names, types):
            members.append(fields[name] if name in fields else (yield self._ghost((yield self._parameter(address)))))
        return members

    def _tuple_types(self, julia: JuliaType) -> Call:
        if julia.short_name != "NTuple":
            return julia.parameters
        count = yield self._parameter(julia.parameters[0])
        require(self._afford(count * len(julia.parameters[1:])), "a tuple claims too many elements")
        return julia.parameters[1:] * count

    def _ghost(self, julia: JuliaType) -> Call:
        """The one value of a type that holds no data."""
        return (yield self._once(self._ghosts, julia, self._new_ghost(julia)))

    def _new_ghost(self, julia: JuliaType) -> Call:
        if julia.name == "Core.Nothing":
            return None
        if "#" in julia.name:  # a function
            return julia.name.partition("#")[2]
        if julia.name == "Base.Val":
            found = yield self._parameter(julia.parameters[0])
            return found.name if isinstance(found, JuliaType) else found
        if not julia.parameters or julia.short_name in (*_TUPLES, "NamedTuple", "UntypedNamedTuple", "Pair"):
            return (yield self._assemble(julia, {}))
        # All that such a struct says is in its type's parameters, as with the axes of a ComponentArray.
        parameters = []
        for address in julia.parameters:
            found = yield self._parameter(address)
            parameters.append((yield self._ghost(found)) if isinstance(found, JuliaType) else found)
        if julia.name == "Base.RefValue":
            return parameters[0]
        return record(julia.short_name, map(str, range(len(parameters))))(*parameters)

    def _parameter(self, address: int) -> Call:
        """A type, or a value such as a count or a tuple of names."""
        if not address:
            return JuliaType()
        found = self._container.object(address)
        if found.is_datatype:
            return self._type_of(address)
        data = self._container.data(found)
        if self._type_of(data.datatype.address).name == "Core.DataType":
            return self._parse_type(data.decoded())
        before = self._nodes
        value = yield self.value(address)
        self._nodes = before
        require(not is_unreadable(value), "its type cannot be read")
        return value

    def _attribute_type(self, address: int) -> JuliaType:
        data = self._container.attribute(self._container.object(address), "julia_type") if address else None
        return JuliaType() if data is None else self._parse_type(data.decoded())

    def _parse_type(self, data: memoryview) -> JuliaType:
        variable = self._container.variable
        return JuliaType(_text(variable(data[:16])), _addresses(variable(data[16:], 8)))


def _array(data: Data, dtype: DType, shape: tuple[int, ...]) -> Any:
    """HDF5 lists Julia's axes in reverse, so the transpose has Julia's shape and indices."""

    def transposed() -> Any:
        return np.ndarray(shape, dtype, data.decoded()).T

    if not data.nbytes:
        return np.empty(shape[::-1], dtype)
    return streams.Streamed(dtype, shape[::-1], lambda: source.pieces(transposed())) if data.filters else transposed()


def _restored(julia: JuliaType, written: Any) -> Any:
    """The value of a type that JLD2 writes as another."""
    if is_unreadable(written):
        return written
    if julia.short_name in _TUPLES:
        if isinstance(written, list):
            return tuple(written)
        numbers = source.whole(written)
        return tuple(numbers.tolist() if numbers.dtype.name in _AS_PYTHON else numbers.view(dtypes.real(numbers.dtype)))
    if julia.name in ("Base.Dict", "Base.IdDict"):
        return _dictionary(written)
    if julia.short_name == "BigInt":
        size = functools.reduce(lambda total, digit: 62 * total + _BASE_62.index(digit), written.lstrip("-"), 0)
        return -size if written.startswith("-") else size
    return written


def _primitive(datatype: Datatype, julia: JuliaType, data: memoryview) -> Any:
    if julia.name == "Core.Char":
        return _text(memoryview(bytes(data)[::-1].rstrip(b"\0") or b"\0"))
    is_signed = julia.name == "Core.Int128" or (datatype.kind == hdf5.INTEGER and bool(datatype.bits & 8))
    number = int.from_bytes(data, "little", signed=is_signed)
    if datatype.kind == hdf5.INTEGER or julia.name in ("Core.Int128", "Core.UInt128"):
        return number
    return record(julia.short_name or "Primitive", ["bits"])(number)  # such as a member of an enum


def _dictionary(pairs: Any) -> Any:
    """A dict if Python can have these keys, and tell them apart; else the list of pairs."""
    if is_unreadable(pairs) or any(map(is_unreadable, pairs)):
        return pairs
    keys = [key if type(key) is tuple else (key,) for key, _ in pairs]
    if all(type(part) in SCALARS or isinstance(part, np.generic) for key in keys for part in key):
        found = dict(map(tuple, pairs))
        return found if len(found) == len(pairs) else pairs
    return pairs
