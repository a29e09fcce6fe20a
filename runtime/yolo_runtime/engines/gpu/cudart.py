"""The few CUDA runtime calls that the GPU path needs, on the library that onnxruntime has already loaded."""

import ctypes
import functools
import sys
import weakref
from ctypes import byref, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.errors import YoloError

TO_DEVICE, TO_HOST, ON_DEVICE = 1, 2, 3  # cudaMemcpyKind
NON_BLOCKING_STREAM, EVENT_WITHOUT_TIMING = 1, 2


def library_name(stem: str, major: int) -> str:
    return f"{stem}64_{major}.dll" if sys.platform == "win32" else f"lib{stem}.so.{major}"


def cuda_major() -> int:
    """The CUDA version that the installed onnxruntime was built for."""
    from yolo_runtime.engines.sessions import ort

    return int((getattr(ort, "cuda_version", "") or "13").partition(".")[0])


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(library_name("cudart", cuda_major()))
    library.cudaGetErrorString.restype = ctypes.c_char_p
    return library


def call(name: str, *arguments: Any) -> None:
    if status := getattr(_library(), name)(*arguments):
        raise YoloError(f"{name}: {_library().cudaGetErrorString(status).decode()}")


def device_count() -> int:
    count = ctypes.c_int()
    call("cudaGetDeviceCount", byref(count))
    return count.value


def device_identity(device: int) -> str:
    """The GPU's name and compute capability."""
    properties = ctypes.create_string_buffer(4096)  # cudaDeviceProp, which starts with the name
    call("cudaGetDeviceProperties" if cuda_major() >= 13 else "cudaGetDeviceProperties_v2", properties, device)
    major, minor = ctypes.c_int(), ctypes.c_int()
    call("cudaDeviceGetAttribute", byref(major), 75, device)
    call("cudaDeviceGetAttribute", byref(minor), 76, device)
    return f"{properties.value.decode()} sm{major.value}{minor.value}"


def _release_with(owner: object, name: str, handle: c_void_p) -> None:
    weakref.finalize(owner, getattr(_library(), name), handle).atexit = False


class Event:
    def __init__(self) -> None:
        self.handle = c_void_p()
        call("cudaEventCreateWithFlags", byref(self.handle), EVENT_WITHOUT_TIMING)
        _release_with(self, "cudaEventDestroy", self.handle)

    def wait(self) -> None:
        call("cudaEventSynchronize", self.handle)


class Stream:
    """Never destroyed: onnxruntime uses a compute stream until its last session is collected, in no set order."""

    def __init__(self) -> None:
        self.handle = c_void_p()
        call("cudaStreamCreateWithFlags", byref(self.handle), NON_BLOCKING_STREAM)

    @property
    def address(self) -> int:
        return self.handle.value or 0

    def copy(self, target: int, source: int, size: int, kind: int) -> None:
        call("cudaMemcpyAsync", c_void_p(target), c_void_p(source), c_size_t(size), kind, self.handle)

    def record(self, event: Event) -> None:
        call("cudaEventRecord", event.handle, self.handle)

    def follow(self, event: Event) -> None:
        call("cudaStreamWaitEvent", self.handle, event.handle, 0)

    def wait(self) -> None:
        call("cudaStreamSynchronize", self.handle)


class DeviceBuffer:
    def __init__(self, size: int) -> None:
        pointer = c_void_p()
        call("cudaMalloc", byref(pointer), c_size_t(size))
        _release_with(self, "cudaFree", pointer)
        self.address = pointer.value or 0


def pinned_bytes(size: int) -> NDArray[np.uint8]:
    """Page-locked host memory, which the GPU copies to and from without the CPU. It lives as long as any view."""
    pointer = c_void_p()
    call("cudaHostAlloc", byref(pointer), c_size_t(size), 0)
    memory = (ctypes.c_uint8 * size).from_address(pointer.value or 0)
    _release_with(memory, "cudaFreeHost", pointer)
    return np.frombuffer(memoryview(memory), np.uint8)
