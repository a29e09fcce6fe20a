"""Finding the pixels of a GPU tensor from any library, through DLPack."""

import ctypes
from typing import Any

from yolo_runtime.engines.engine import DeviceArray
from yolo_runtime.errors import YoloError
from yolo_runtime.images import check_shape

TYPE_NAMES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Tensor(ctypes.Structure):
    """dlpack.h's DLTensor, with which a capsule's DLManagedTensor starts."""

    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("type_bits", ctypes.c_uint8),
        ("type_lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


def borrow(tensor: Any, stream: int) -> DeviceArray:
    """The tensor's library makes `stream` wait for its pending writes. The capsule frees the tensor when collected."""
    try:
        capsule = tensor.__dlpack__(stream=stream)
    except Exception as error:  # each library has its own exception types
        raise YoloError(f"frame: DLPack cannot share it ({error}); pass a contiguous uint8 tensor") from error
    described = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    shape = tuple(described.shape[: described.ndim])
    check_shape(shape, f"{TYPE_NAMES.get(described.type_code, 'type ')}{described.type_bits}")
    contiguous = [3 * shape[1], 3, 1]
    strides = described.strides[:3] if described.strides else contiguous
    if any(side > 1 and have != want for side, have, want in zip(shape, strides, contiguous, strict=True)):
        raise YoloError("frame: its pixels are not contiguous on the GPU; pass frame.contiguous()")
    return DeviceArray(described.data + described.byte_offset, shape, capsule)
