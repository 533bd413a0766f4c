"""Plain HDF5, such as Keras weights: groups are dicts and datasets are tensors. No other file is ever opened."""

import functools
import importlib.util
import math
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any

import h5py
import numpy as np
from h5py import h5d, h5s, h5t, h5z

from nestsave.errors import CorruptFileError
from nestsave.formats import exporting, streams
from nestsave.formats.exporting import NOT_A_VALUE, Leaf
from nestsave.formats.interface import Export, Imported, cause, damaged, decoding, unsupported
from nestsave.formats.unwinding import Call, unwind
from nestsave.store import files, header, identify
from nestsave.store.layout import dataset_properties, hdf5_type
from nestsave.store.plan import HDF5_DIMENSIONS
from nestsave.store.sink import Sink
from nestsave.tensors import dtypes, regions, source
from nestsave.tensors.dtypes import Array, DType
from nestsave.tensors.source import Source

_NAME = identify.PLAIN_HDF5
_SCALAR = "nestsave_scalar"  # the attribute that tells a Python number from an array without axes
_BFLOAT16 = np.dtype(dtypes.named("bfloat16"))
_SOFT_LINKS = 16
_REPEATED_LINKS = 1_000_000


def read(path: str, resources: ExitStack) -> Imported:
    with decoding(_NAME):
        file = resources.enter_context(h5py.File(path, "r", locking=False, rdcc_nbytes=0))
        if file.userblock_size == header.SIZE and set(header.TABLES) <= set(file):
            raise CorruptFileError("this is a nestsave file whose header is damaged; copy it again")
        walker = _Walker(file)
        state = unwind(walker.value(file, ""))
    own = walker.attributes.pop("", {})
    key = "attributes" if "attributes" not in own else "/attributes"
    return Imported(state, own | ({key: walker.attributes} if walker.attributes else {}))


class _Walker:
    def __init__(self, file: Any) -> None:
        self._file = file
        self._seen: dict[int, tuple[Any, int]] = {}  # by address: a value and its number of links
        self._links = self._repeated = 0
        self.attributes: dict[str, dict[str, Any]] = {}

    def value(self, item: Any, path: str) -> Call:
        address = h5py.h5o.get_info(item.id).addr
        if address in self._seen:
            value, links = self._seen[address]
            self._links, self._repeated = self._links + links, self._repeated + links
            return value if not links or self._repeated < _REPEATED_LINKS else unsupported("it is linked too often")
        if found := {name: _attribute(item, name) for name in item.attrs if name != _SCALAR}:
            self.attributes[path] = found
        if isinstance(item, h5py.Dataset):
            self._seen[address] = (_dataset(item), 0)
        elif isinstance(item, h5py.Group):
            self._seen[address] = (unsupported("it links to a group that contains it"), 0)
            before, members = self._links, {}
            for name in item:
                self._links += 1
                try:
                    member = self._resolve(item, name)
                    if isinstance(member, h5py.HLObject):
                        member = yield self.value(member, f"{path}/{name}"[-1000:] if path else name)
                except (OSError, LookupError, ValueError, TypeError, RuntimeError) as error:
                    member = damaged(cause(error))
                members[name] = member
            self._seen[address] = (members, self._links - before)
        else:
            self._seen[address] = (str(item.dtype), 0)
        return self._seen[address][0]

    def _resolve(self, item: Any, name: str) -> Any:
        """Follow soft links a step at a time, since HDF5 would follow an external link in the middle of one."""
        steps, followed = [name], 0
        while steps:
            link = item.get(step := steps.pop(), getlink=True) if isinstance(item, h5py.Group) else None
            if isinstance(link, h5py.ExternalLink):
                return unsupported(f"it is an external link to {link.filename}; convert that file itself")
            if link is None or followed > _SOFT_LINKS:
                return unsupported("it is a soft link that leads nowhere")
            if isinstance(link, h5py.SoftLink):
                item, followed = self._file if link.path.startswith("/") else item, followed + 1
                steps += [part for part in reversed(link.path.split("/")) if part not in ("", ".")]
            else:
                item = item[step]
        return item


def _attribute(item: Any, name: str) -> Any:
    try:
        return _python(item.attrs[name])
    except (OSError, TypeError):
        return "(an attribute that h5py cannot read)"


def _python(value: Any, depth: int = 0) -> Any:
    """Strings and small values as Python's own. HDF5 bounds their nesting."""
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple) and depth < 2 * HDF5_DIMENSIONS:
        return [_python(member, depth + 1) for member in value]
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return value
    if isinstance(value, h5py.Empty):
        return None
    return value if isinstance(value, bool | int | float | complex | str) else repr(value)


def _dataset(dataset: Any) -> Any:
    properties, stored = dataset.id.get_create_plist(), dataset.id.get_type()
    if dataset.is_virtual or properties.get_external_count():
        return unsupported("its data lies in other files, which are not followed; copy it into this one with h5repack")
    if dataset.shape is None:
        return None
    for number in range(properties.get_nfilters()):
        code = properties.get_filter(number)[0]
        if not h5z.filter_avail(code) and importlib.util.find_spec("hdf5plugin"):
            importlib.import_module("hdf5plugin")
        if not h5z.filter_avail(code):
            return unsupported(f"it needs the HDF5 filter {code}; try pip install 'nestsave[convert]'")
    is_string = h5py.check_string_dtype(dataset.dtype) is not None
    if (is_string and (dataset.dtype.hasobject or not dataset.shape)) or (
        _SCALAR in dataset.attrs and not dataset.shape
    ):
        return _python(dataset[()])
    if dataset.dtype.hasobject:
        return unsupported("it holds HDF5 references or ragged arrays")
    if stored.get_class() == h5t.FLOAT and stored.get_size() == 2 and stored == hdf5_type(_BFLOAT16):
        dtype, memory = _BFLOAT16, stored
    else:
        dtype = dataset.dtype if dataset.dtype.names or dataset.dtype.subdtype else np.dtype(dataset.dtype.str)
        dtype = dtype.newbyteorder("<") if dtype.kind in "iufc" else dtype
        memory = h5t.py_create(dataset.dtype if dtype.kind in "SV" else dtype)
    decode = functools.partial(_slabs, dataset, dtype.itemsize, memory)
    return streams.Streamed(dtype.base, (*dataset.shape, *dtype.shape), decode)


def _slabs(dataset: Any, width: int, memory_type: Any) -> Iterator[Array]:
    """Runs in C order that cut no chunk, so that each is decompressed once."""
    shape, count = dataset.shape, math.prod(dataset.shape)
    unit = 1
    if dataset.chunks:
        axis = next((axis for axis, length in enumerate(dataset.chunks) if length > 1), len(shape) - 1)
        unit = dataset.chunks[axis] * math.prod(shape[axis + 1 :])
    step = max(source.PIECE // (unit * width), 1) * unit
    for start in range(0, count, step):
        for region, _ in regions.cover(shape, start, min(start + step, count)):
            extent, space = regions.extent(region), dataset.id.get_space()
            if region:
                space.select_hyperslab(tuple(axis.start for axis in region), extent)
            out = np.zeros(extent, dtypes.opaque(width))
            dataset.id.read(h5s.create_simple(extent), space, out, memory_type)
            yield dtypes.as_bytes(out)


def write(export: Export) -> None:
    found = exporting.leaves(export)
    names = [leaf.name("/") for leaf in found]
    taken, clashes = set[str](), set[str]()
    for name in names:
        (clashes if name in taken else taken).add(name)
    clashes |= taken & {name[:at] for name in names for at, letter in enumerate(name) if letter == "/"}
    exporting.check(export, _NAME, found, lambda leaf: "its name is taken" if leaf.name("/") in clashes else _why(leaf))

    # As for a .nest file, h5py lays the file out in memory and never meets a full disk.
    sink, placed = Sink(), list[tuple[int, Source]]()
    with h5py.File(sink, "w", track_order=True) as layout:
        layout.attrs.update(exporting.metadata(export, _NAME, _as_attribute))
        first: dict[int, str] = {}
        for leaf, name in zip(found, names):
            *parents, last = name.split("/")
            group = functools.reduce(_group, parents, layout)
            if leaf.tensor is None:
                _add_value(group, last, leaf.value)
            elif first.setdefault(id(leaf.tensor), name) != name:
                group[last] = layout[first[id(leaf.tensor)]]
            else:
                stored, space = hdf5_type(dtypes.carried(leaf.tensor.dtype)), h5s.create_simple(leaf.tensor.shape)
                dataset = h5d.create(group.id, None, stored, space, dataset_properties(None, False))
                group[last] = h5py.Dataset(dataset)
                placed += [(dataset.get_offset(), leaf.tensor)] if leaf.tensor.nbytes else []
    export.meter.expect(sum(tensor.nbytes for _, tensor in placed))
    with export.replacing() as file:
        exporting.write_tensors(export, file, placed)
        at = 0
        for offset, nbytes in sorted([*((offset, tensor.nbytes) for offset, tensor in placed), (sink.length, 0)]):
            files.write(file, at, sink.contents(at, offset))
            at = offset + nbytes


def _group(parent: Any, name: str) -> Any:
    return parent[name] if name in parent else parent.create_group(name, track_order=True)


def _add_value(group: Any, name: str, value: Any) -> None:
    if value is NOT_A_VALUE:
        _group(group, name)
        return
    group[name] = h5py.Empty("u1") if value is None else str(value) if isinstance(value, str) else value
    if type(value) in (bool, int, float, complex):
        group[name].attrs[_SCALAR] = True


def _holds(dtype: DType) -> bool:
    return dtype.itemsize > 0 and (dtype.kind in "biufcS" or dtypes.carried(dtype) == _BFLOAT16)


def _why(leaf: Leaf) -> str | None:
    if not exporting.is_text(leaf.name("/")) or {"", "."} & set(leaf.name("/").split("/")):
        return "HDF5 cannot have its name"
    if leaf.tensor is None:
        is_scalar = not isinstance(leaf.value, set | list | tuple) and _as_attribute(leaf.value) is not None
        is_group = leaf.value is NOT_A_VALUE and leaf.kind != exporting.SPARSE
        return None if is_scalar or is_group or leaf.value is None else leaf.kind
    if len(leaf.tensor.shape) > HDF5_DIMENSIONS:
        return f"a tensor with {len(leaf.tensor.shape)} axes"
    return None if _holds(dtypes.carried(leaf.tensor.dtype)) else f"a tensor of {dtypes.label(leaf.tensor.dtype)}"


def _as_attribute(value: Any) -> Any:
    """A string, a number, or a list of strings or of numbers of one type; else None."""
    members = list(value) if type(value) in (list, tuple) else [value]
    if len(set(map(type, members))) != 1:
        return None
    if isinstance(members[0], str):
        return value if all(map(exporting.is_text, members)) else None
    if not isinstance(members[0], bool | int | float | complex | np.generic):
        return None
    array = np.asarray(value)
    is_exact = array.dtype.kind in ("iu" if type(members[0]) is int else "biufc") and array.dtype.isbuiltin == 1
    return array if is_exact else None
