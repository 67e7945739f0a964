"""CuPy's arrays. Like them, they never mix with numpy's by themselves."""

import math

import numpy as np

from simulated import memory
from simulated.streams import Current, current
from simulated.timeline import DEVICE, site

__all__ = ["asarray", "ascontiguousarray", "concatenate", "empty", "ndarray"]
consumer = Current()
"""The current stream of the library that takes arrays through DLPack."""


class _Exported:
    """Keeps an array's memory alive for a consumer."""

    def __init__(self, array):
        self.__array_interface__, self._array = array.host.__array_interface__, array


class ndarray:
    __array_ufunc__ = None

    def __init__(self, shape, dtype, memptr):
        shape = (shape,) if isinstance(shape, int) else tuple(shape)
        if memptr.ptr + math.prod(shape) * np.dtype(dtype).itemsize > memptr.mem.ptr + memptr.mem.size:
            DEVICE.report(f"{site()} makes an array that is larger than its memory")
        self.host, self._memory = DEVICE.view(memptr.ptr, shape, dtype), memptr.mem

    def __getattr__(self, name):
        if name in ("dtype", "flags", "nbytes", "ndim", "shape", "size"):
            return getattr(self.host, name)
        raise AttributeError(name)

    @property
    def data(self):
        if not self.flags.c_contiguous:
            DEVICE.report(f"{site()} takes the address of an array that is not contiguous")
        return memory.MemoryPointer(self._memory, self.host.ctypes.data - self._memory.ptr)

    def __len__(self):
        return len(self.host)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __getitem__(self, key):
        return self._derived(self.host[_key(key)])

    def __setitem__(self, key, value):
        target = self.host[_key(key)]
        written = target if np.may_share_memory(target, self.host) else self.host
        DEVICE.touch(current().queue, _views([value]), [written])
        self.host[_key(key)] = _host(value)

    def fill(self, value):
        self[...] = value

    def take(self, indices, axis=None, out=None):
        return _result(self.host.take(_host(indices), axis), [self, indices], out)

    def get(self):
        DEVICE.touch(current().queue, [self.host])
        DEVICE.counts["downloads"] += 1
        current().synchronize()
        return self.host.copy()

    def tolist(self):
        return self.get().tolist()

    def __bool__(self):
        return bool(self.get())

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __array_function__(self, function, types, arguments, options):
        ours = _FUNCTIONS.get(function)
        return ours(*arguments, **options) if ours and set(types) == {ndarray} else NotImplemented

    def __dlpack_device__(self):
        return self.host.__dlpack_device__()

    def __dlpack__(self, **options):
        consumer().queue.follow(current().queue.mark())
        DEVICE.touch(consumer().queue, [self.host])
        return np.asarray(_Exported(self)).__dlpack__(**options)

    def _derived(self, host):
        """A view if numpy made one, and otherwise the result of a kernel."""
        if host.size and not np.may_share_memory(host, self.host):
            return _result(host, [self])
        view = object.__new__(ndarray)
        view.host, view._memory = host, self._memory
        return view


def _viewing(name):
    return lambda self, *arguments: self._derived(getattr(self.host, name)(*arguments))


def _computing(name):
    def compute(self, *arguments, **options):
        return _result(getattr(self.host, name)(*map(_host, arguments), **options), [self, *arguments])

    return compute


for _name in "ravel", "reshape", "swapaxes", "transpose", "view":
    setattr(ndarray, _name, _viewing(_name))
for _name in "all", "max", "mean", "sum", "__add__", "__eq__", "__mul__", "__sub__":
    setattr(ndarray, _name, _computing(_name))


def _host(value):
    if isinstance(value, np.ndarray):
        raise TypeError(f"Unsupported type {type(value)}")
    return value.host if isinstance(value, ndarray) else value


def _views(values):
    return [value.host for value in values if isinstance(value, ndarray)]


def _key(key):
    """With an ellipsis, so that one element is a view too."""
    parts = tuple(map(_host, key if isinstance(key, tuple) else [key]))
    return parts if any(part is ... for part in parts) else (*parts, ...)


def _result(values, inputs, out=None):
    values = np.asarray(values)
    out = empty(values.shape, values.dtype) if out is None else out
    if (out.shape, out.dtype) != (values.shape, values.dtype):
        raise ValueError("Output shape or dtype mismatch")
    DEVICE.touch(current().queue, _views(inputs), [out.host])
    out.host[...] = values
    return out


def empty(shape, dtype):
    return ndarray(shape, dtype, memory.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize))


def asarray(a):
    if hasattr(a, "device_array"):  # as through the CUDA array interface
        return a.device_array
    return a if isinstance(a, ndarray) else _result(a, [])


def ascontiguousarray(a):
    return a if a.flags.c_contiguous else _result(a.host, [a])


def concatenate(tup, axis=0, out=None):
    return _result(np.concatenate(list(map(_host, tup)), axis), tup, out)


_FUNCTIONS = {
    np.asarray: asarray,
    np.concatenate: concatenate,
    np.stack: lambda arrays: _result(np.stack(list(map(_host, arrays))), arrays),
    np.broadcast_to: lambda array, shape: array._derived(np.broadcast_to(array.host, shape)),
}
