"""What the host tells the kernels about one request: its thresholds, its classes and each frame's geometry."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.engines.engine import Selection
from yolo_runtime.engines.gpu.fused.launches import HEADER, Pointer, round_up


class Geometry(NamedTuple):
    """The kernels read these by position."""

    address: int
    height: int
    width: int
    top: int
    left: int
    resized_height: int
    resized_width: int
    packed: bool  # only `rows_read` were uploaded
    bgr: bool


class Header:
    def __init__(self, classes: int) -> None:
        self.thresholds = Pointer(HEADER, 0, "float32")
        self.allowed = Pointer(HEADER, 16, "int8")
        self.geometry = Pointer(HEADER, 16 + round_up(classes, 16), "int64")

    def size(self, frames: int) -> int:
        return self.geometry.offset + 8 * len(Geometry._fields) * frames

    def write(self, memory: NDArray[np.uint8], selection: Selection, frames: Sequence[Geometry]) -> None:
        memory[:12].view(np.float32)[:] = selection.conf, selection.iou, selection.agnostic
        allowed = memory[self.allowed.offset : self.geometry.offset]
        allowed.fill(not selection.class_ids)
        if selection.class_ids:
            allowed[list(selection.class_ids)] = 1
        memory[self.geometry.offset :].view(np.int64).reshape(len(frames), -1)[:] = frames
