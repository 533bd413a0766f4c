"""Move bytes between GPUs and the host through a fixed ring of pinned buffers, with cupy.

Each pipeline thread takes a slot, copies on that slot's own stream and waits for the copy. So while one thread's copy
is in flight, the others hash, compress and do I/O.
"""

import ctypes
import functools
import importlib
import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from nestsave.tensors import regions
from nestsave.tensors.dtypes import Array, DType, Shape
from nestsave.tensors.source import Deferred

SLOTS = 16
SLOT_BYTES = 4 << 20
_CARRIERS = {1: "u1", 2: "u2", 4: "u4", 8: "u8", 16: "c16"}


@functools.cache
def unavailable() -> str | None:
    """Why cupy cannot be used here, if it cannot."""
    try:
        count = _cupy().cuda.runtime.getDeviceCount()
    except ModuleNotFoundError:
        return "cupy is not installed"
    except (ImportError, OSError, RuntimeError) as error:
        cause = next((line for line in reversed(str(error).splitlines()) if line.strip("= ")), "").strip()
        return f"cupy finds no working CUDA driver ({cause})"
    return None if count else "cupy finds no GPU"


def _cupy() -> Any:
    return importlib.import_module("cupy")


_pinned: set[range] = set()


def pinned(size: int, ordinal: int) -> Array:
    """Host memory that every device can copy to and from directly. It is freed with its last view."""
    runtime = _cupy().cuda.runtime
    with _cupy().cuda.Device(ordinal):
        address = runtime.hostAlloc(size, runtime.hostAllocPortable)
    memory: Any = (ctypes.c_uint8 * size).from_address(address)
    _pinned.add(addresses := range(address, address + size))

    def free() -> None:
        _pinned.discard(addresses)
        runtime.freeHost(address)

    weakref.finalize(memory, free).atexit = False
    return np.frombuffer(memory, np.uint8)


class _Slot:
    def __init__(self) -> None:
        self.buffer: Array | None = None
        self.streams: dict[int, Any] = {}


class _Ring:
    def __init__(self) -> None:
        self._free = [_Slot() for _ in range(SLOTS)]
        self._changed = threading.Condition()

    @contextmanager
    def slot(self, ordinal: int) -> Iterator[_Slot]:
        """A slot whose stream for this device is current. Nothing is in flight on it afterwards."""
        with self._changed:
            self._changed.wait_for(lambda: self._free)
            slot = self._free.pop()
        try:
            with _cupy().cuda.Device(ordinal):
                if slot.buffer is None:
                    slot.buffer = pinned(SLOT_BYTES, ordinal)
                if ordinal not in slot.streams:
                    slot.streams[ordinal] = _cupy().cuda.Stream(non_blocking=True)
                with slot.streams[ordinal] as stream:
                    try:
                        yield slot
                    finally:
                        stream.synchronize()
        finally:
            with self._changed:
                self._free.append(slot)
                self._changed.notify()

    def release(self) -> None:
        with self._changed:
            for slot in self._free:
                slot.buffer = None


_RING = _Ring()


@contextmanager
def session() -> Iterator[None]:
    """Gives the ring's pinned memory back when the work inside has ended, however it ends."""
    try:
        yield
    finally:
        _RING.release()


class DeviceTensor(Deferred):
    """GPU memory by its address, so that no library and no dtype needs a copy. Its pending work must be finished."""

    def __init__(self, owner: Any, ordinal: int, address: int, dtype: DType, shape: Shape, strides: Shape | None):
        """`strides` are in bytes, or None for C order."""
        super().__init__(dtype, shape)
        self._owner, self._address, self._strides = owner, address, strides
        self.gpu: int = ordinal

    def fill(self, start: int, out: Array) -> None:
        self._move(start, out, to_device=False)

    def put(self, start: int, data: Array) -> None:
        self._move(start, data, to_device=True)

    def _move(self, start: int, host: Array, to_device: bool) -> None:
        is_pinned = any(host.ctypes.data in addresses for addresses in tuple(_pinned))
        for at in range(0, len(host), SLOT_BYTES):
            part = host[at : at + SLOT_BYTES]
            with _RING.slot(self.gpu) as slot:
                # No view of a slot's buffer may stay in a frame, where a traceback would keep it pinned.
                assert slot.buffer is not None
                address = (part if is_pinned else slot.buffer).ctypes.data
                if to_device and not is_pinned:
                    slot.buffer[: len(part)] = part
                self._copy(start + at, address, len(part), to_device, slot.streams[self.gpu])
                if not to_device and not is_pinned:
                    part[:] = slot.buffer[: len(part)]

    def _copy(self, start: int, host: int, length: int, to_device: bool, stream: Any) -> None:
        cupy = _cupy()
        runtime, width = cupy.cuda.runtime, self.dtype.itemsize

        def copy(device: int, host: int, length: int) -> None:
            if to_device:
                runtime.memcpyAsync(device, host, length, runtime.memcpyHostToDevice, stream.ptr)
            else:
                runtime.memcpyAsync(host, device, length, runtime.memcpyDeviceToHost, stream.ptr)

        if self._strides is None:
            copy(self._address + start, host, length)
            stream.synchronize()
            return
        values = self._strided(self._strides)
        for region, run in regions.cover(self.shape, start // width, (start + length) // width):
            part = regions.slices(region)
            packed = cupy.empty(regions.extent(region), values.dtype) if to_device else values[part].copy(order="C")
            copy(packed.data.ptr, host + run.start * width, packed.nbytes)
            if to_device:
                values[part] = packed
            stream.synchronize()

    def _strided(self, strides: Shape) -> Any:
        cuda = _cupy().cuda
        reaches = [stride * (length - 1) for stride, length in zip(strides, self.shape)]
        below, size = -sum(min(reach, 0) for reach in reaches), sum(map(abs, reaches)) + self.dtype.itemsize
        memory = cuda.UnownedMemory(self._address - below, size, self._owner, self.gpu)
        return _cupy().ndarray(self.shape, _CARRIERS[self.dtype.itemsize], cuda.MemoryPointer(memory, below), strides)
