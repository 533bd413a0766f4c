"""PyTorch's `torch.save` files, read only through `weights_only=True`, and written so that it accepts them."""

import mmap
import os
import pickle
import re
import tempfile
import threading
import zipfile
from contextlib import ExitStack
from typing import Any

import numpy as np

from nestsave.errors import CorruptFileError, LimitError, UnsupportedTypeError
from nestsave.formats import exporting, streams
from nestsave.formats.exporting import NOT_A_VALUE, Leaf
from nestsave.formats.interface import AGAIN, Export, Imported, decoding, need
from nestsave.packing import parsing
from nestsave.store import identify
from nestsave.tensors import dtypes, libraries
from nestsave.tensors.dtypes import Array
from nestsave.text import plain
from nestsave.tree import values
from nestsave.tree.build import build
from nestsave.tree.nodes import BOX, DICT, MAP, PLAIN, RECORD, TENSOR, Parts, Tree
from nestsave.tree.paths import Paths
from nestsave.tree.reshaping import rebuilt

_NAME = identify.PYTORCH
_ALLOWING = threading.Lock()  # torch has one list of allowed classes for the whole process
_ALIGNMENT = 64
_KEPT_BOXES = ("collections:OrderedDict", "collections:Counter")


class _Inert:
    """Takes the place of a class or function that torch does not allow, so that the rest of the file can be read."""

    refusal = ""

    def __init__(self, *_: Any) -> None:
        pass

    def __setstate__(self, _: Any) -> None:
        pass

    def state_dict(self) -> Any:
        """Erasure calls this, and keeps the error until it is known whether the value is wanted."""
        raise UnsupportedTypeError(self.refusal)


def _inert(name: str) -> type:
    module, _, short = name.rpartition(".")
    refusal = f"it is a pickled {plain(name)}, which only running code could rebuild"
    return type(short, (_Inert,), {"__module__": module, "refusal": refusal})


def read(path: str, resources: ExitStack) -> Imported:
    torch = need("torch", path, "torch")
    file = resources.enter_context(open(path, "rb"))  # noqa: SIM115
    is_zip = file.read(2) == b"PK"
    file.seek(0)
    if is_zip and not zipfile.is_zipfile(path):
        raise CorruptFileError(f"this {_NAME} file is truncated: the directory at its end is missing; {AGAIN}")
    with decoding(_NAME), _ALLOWING:
        if is_zip:
            with zipfile.ZipFile(path) as archive:
                members = archive.infolist()
            if any(member.filename.endswith("/constants.pkl") for member in members):
                raise UnsupportedTypeError("this is a TorchScript program; save its state_dict() with torch.save")
        # Given a name that ends in .safetensors, torch would go by the name. It maps compressed members wrongly.
        can_map = is_zip and not path.endswith(".safetensors")
        can_map = can_map and not any(member.compress_type for member in members if "/data/" in member.filename)
        try:
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_zip else []
            with torch.serialization.safe_globals([(_inert(name), name) for name in names]):
                return Imported(torch.load(path if can_map else file, "cpu", weights_only=True, mmap=can_map))
        except pickle.UnpicklingError as error:
            # The first error has the cause. Torch wraps it in a page of advice.
            reason = plain(re.split(r"\. Please use|\n", str(error.__context__ or error))[0].rstrip("."))
            raise UnsupportedTypeError(
                f"torch refuses to load it with weights_only=True ({reason}). If you trust the"
                " file, load it yourself with weights_only=False, and pass what you need to nestsave.save."
            ) from None


def write(export: Export) -> None:
    torch = need("torch", export.place.name, "torch")
    exporting.check(export, _NAME, exporting.leaves(export), lambda leaf: _objection(torch, leaf))
    exporting.metadata(export, _NAME)
    tree = _in_plain_containers(export.contents.tree)
    with export.replacing() as file:
        arrays = _spooled(export, os.path.dirname(str(file.name)))
        made: dict[Any, Any] = {}
        for node in tree.tensors:
            origin, number = tree.type(node), tree.payloads[node]
            library = origin.kind if origin.kind == libraries.PYTHON else "torch"
            if (number, origin) not in made:
                adapter, variant = libraries.adapter(library), origin.name if origin.kind == library else ""
                (made[number, origin],) = adapter.dress(adapter.from_host([arrays[number]], None), variant)
        state = build(tree, [made[tree.payloads[node], tree.type(node)] for node in tree.tensors], ("torch",))
        with open(file.fileno(), "wb", closefd=False) as buffered:
            try:
                torch.save(state, buffered)
            except RecursionError:
                raise LimitError("the tree is too deep for pickle") from None
            except RuntimeError as error:
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None


def _objection(torch: Any, leaf: Leaf) -> str | None:
    if not all(_is_allowed(torch, step) for step in leaf.steps):
        return "its key is not a plain value"
    if leaf.tensor is not None:
        dtype = dtypes.carried(streams.little_endian(leaf.tensor).dtype)
        return None if libraries.adapter("torch").holds(dtype) else f"a tensor of {dtypes.label(dtype)}"
    is_allowed = leaf.value is NOT_A_VALUE or _is_number(leaf.value) or _is_allowed(torch, leaf.value)
    return None if is_allowed else leaf.kind


def _is_allowed(torch: Any, value: Any) -> bool:
    pending = [value]
    while pending:
        value = pending.pop()
        if type(value) in (tuple, set):
            pending += value
        elif type(value) is int:
            if value.bit_length() >= 255 * 8:  # pickle's longer form is not among the allowed instructions
                return False
        elif type(value) is bytes:
            if not value:  # it pickles as a call of `bytes`
                return False
        elif type(value) not in (type(None), bool, float, complex, str, torch.Size, torch.dtype, torch.device):
            return False
    return True


def _is_number(value: Any) -> bool:
    return isinstance(value, np.generic) and type(value.item()) in (bool, int, float) and value.dtype.kind not in "mM"


def _in_plain_containers(tree: Tree) -> Tree:
    """Records become dicts and NumPy scalars become Python's, since `weights_only=True` knows neither."""
    finder = Paths(tree)

    def expand(node: int) -> Parts | int:
        origin, content = tree.type(node), tree.content(node)
        if origin.core == BOX and origin.name in _KEPT_BOXES and origin.attributes in ((), ("_metadata",)):
            return Parts(origin, None, tree.children(node))
        origin, payload = tree.type(content), tree.payloads[content]
        if origin.name == "numpy.scalar":
            with parsing("a value in /nodes"):
                return Parts(PLAIN, values.build(origin, payload).item())
        if origin.core == TENSOR or origin.kind == "sparse":
            return content
        entries = exporting.data_entries(finder, node)
        children = [child for _, child in entries]
        if origin.core == RECORD or children != tree.children(content):
            return Parts(DICT, values.encode_keys([step for step, _ in entries]), children)
        return Parts(origin, payload, children) if origin.core == MAP or children else content

    return rebuilt(tree, 0, expand)


def _spooled(export: Export, directory: str) -> list[Array]:
    """`torch.save` wants every tensor at once, so they go through a mapped scratch file instead of memory."""
    tensors, placed, end = list(map(streams.little_endian, export.contents.sources)), [], 0
    for tensor in tensors:
        placed.append((end, tensor))
        end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
    export.meter.expect(sum(tensor.nbytes for tensor in tensors))
    with tempfile.TemporaryFile(dir=directory, buffering=0) as scratch:
        scratch.truncate(end + 1)
        exporting.write_tensors(export, scratch, placed, durable=False)
        mapping = mmap.mmap(scratch.fileno(), 0)
    return [np.ndarray(tensor.shape, dtypes.carried(tensor.dtype), mapping, offset) for offset, tensor in placed]
