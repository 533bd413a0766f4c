"""A stand-in for the part of cupy that nestsave uses, with host memory for devices.

Work on a stream happens only when that stream is synchronised, after a random delay. So a missing wait gives wrong
values, and streams finish out of order.
"""

import ctypes
import random
import threading
import time
import types

import numpy as np

__version__ = "14.0.0"
DEVICES = 2
pinned = {}
peak_pinned = [0]
capacity = [1 << 40]
_streams = {}


class _Current(threading.local):
    def __init__(self):
        self.devices, self.streams = [0], []


_current = _Current()


class Device:
    def __init__(self, number=None):
        self.id = _current.devices[-1] if number is None else number

    def __enter__(self):
        assert self.id < DEVICES
        _current.devices.append(self.id)

    def __exit__(self, *_):
        _current.devices.pop()


class Stream:
    def __init__(self, non_blocking=False):
        self.ptr, self.device, self.queue = id(self), Device().id, []
        _streams[self.ptr] = self

    def __enter__(self):
        assert self.device == Device().id
        _current.streams.append(self)
        return self

    def __exit__(self, *_):
        _current.streams.pop()

    def synchronize(self):
        while self.queue:
            time.sleep(random.random() / 5000)
            self.queue.pop(0)()


_defaults = []
for _number in range(DEVICES):
    with Device(_number):
        _defaults.append(Stream())


def get_current_stream():
    return next((s for s in reversed(_current.streams) if s.device == Device().id), _defaults[Device().id])


def _host_alloc(size, flags):
    buffer = np.full(size, 0xEE, np.uint8)
    pinned[buffer.ctypes.data] = buffer
    peak_pinned[0] = max(peak_pinned[0], sum(map(len, list(pinned.values()))))
    return buffer.ctypes.data


def _memcpy_async(destination, source, size, kind, stream):
    host = source if kind == "to device" else destination
    assert any(start <= host and host + size <= start + len(buffer) for start, buffer in list(pinned.items()))
    assert _streams[stream].device == Device().id
    _streams[stream].queue.append(lambda: ctypes.memmove(destination, source, size))


class ndarray:
    def __init__(self, shape, dtype, memptr=None, strides=None):
        if memptr is None:
            self._set(np.empty(shape, dtype), Device().id)
            if self.nbytes > capacity[0]:
                raise MemoryError(f"Out of memory allocating {self.nbytes} bytes")
            self.values.reshape(-1).view(np.uint8)[:] = 0xDD
        else:
            (address, size, _, device), offset = memptr
            self._set(np.ndarray(shape, dtype, (ctypes.c_uint8 * size).from_address(address), offset, strides), device)

    def _set(self, values, device):
        self.values, self.device, self.data = values, Device(device), types.SimpleNamespace(ptr=values.ctypes.data)
        for name in ("shape", "dtype", "strides", "size", "nbytes", "flags"):
            setattr(self, name, getattr(values, name))
        return self

    def _view(self, values):
        return object.__new__(ndarray)._set(values, self.device.id)

    def __getitem__(self, index):
        return self._view(self.values[index])

    def transpose(self):
        return self._view(self.values.T)

    def __setitem__(self, index, other):
        assert self.device.id == Device().id
        get_current_stream().queue.append(lambda: self.values.__setitem__(index, getattr(other, "values", other)))

    def copy(self, order):
        made = empty(self.shape, self.dtype)
        made[...] = self
        return made

    def get(self):
        get_current_stream().synchronize()
        return self.values.copy()


empty = ndarray


def asarray(values):
    made = empty(values.shape, values.dtype)
    made[...] = values
    return made


cuda = types.SimpleNamespace(
    Device=Device,
    Stream=Stream,
    get_current_stream=get_current_stream,
    UnownedMemory=lambda *arguments: arguments,
    MemoryPointer=lambda *arguments: arguments,
    runtime=types.SimpleNamespace(
        getDeviceCount=lambda: DEVICES,
        hostAlloc=_host_alloc,
        freeHost=pinned.pop,
        hostAllocPortable=1,
        memcpyAsync=_memcpy_async,
        memcpyHostToDevice="to device",
        memcpyDeviceToHost="to host",
    ),
)
