"""The fit on OpenCV, which is faster than the file's own, and is tested to give the same."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from yolo_runtime.engines.engine import Input
from yolo_runtime.metadata import ModelInfo
from yolo_runtime.placement import GREY

MOST_FLOAT_PIXELS = 1_300_000  # past this, the file's own fit is faster: it converts only the pixels that it reads
STRIP_BYTES = 480_000
GREY_MIX = np.array([GREY], np.float32)


class OpenCvFit:
    """It gives levels from 0 to 255. An int8 network rounds its input to 8 bits anyway, so its fit stays in bytes."""

    def __init__(self, info: ModelInfo) -> None:
        self.dtype = np.dtype(np.uint8 if info.precision == "int8" else np.float32)
        self._info = info
        self._fill = round(255 * info.fill) if self.dtype == np.uint8 else 255 * info.fill
        self._arrays = threading.local()

    def suits(self, height: int, width: int) -> bool:
        return height * width <= MOST_FLOAT_PIXELS or self.dtype == np.uint8

    def __call__(self, frames: Sequence[Input]) -> NDArray[Any]:
        """(batch, rows, columns, channels), for frames of one size. It lasts until this thread's next call."""
        height, width = frames[0].size
        at = self._info.place(height, width)
        fitted = self._reused("fitted", (len(frames), *at.input_size, self._info.channels))
        bottom = at.top + at.height
        right = at.left + at.width
        for border in (fitted[:, : at.top], fitted[:, bottom:], fitted[:, :, : at.left], fitted[:, :, right:]):
            border.fill(self._fill)
        count = _strip_count(height, at.height, 3 * width * self.dtype.itemsize)
        for frame, inside in zip(frames, fitted[:, at.top : bottom, at.left : right], strict=True):
            assert isinstance(frame.pixels, np.ndarray)
            strips = frame.pixels.reshape(count, -1, width, 3)
            for strip, out in zip(strips, inside.reshape(count, -1, *inside.shape[1:]), strict=True):
                self._resize(strip, out, bgr=frame.bgr)
        return fitted

    def _resize(self, pixels: NDArray[Any], out: NDArray[Any], *, bgr: bool) -> None:
        rows, columns, channels = out.shape
        if pixels.dtype != self.dtype:
            converted = self._reused("converted", pixels.shape)
            np.copyto(converted, pixels)
            pixels = converted
        if channels == 1:
            mix = GREY_MIX[:, ::-1].copy() if bgr else GREY_MIX
            out[...] = cv2.transform(cv2.resize(pixels, (columns, rows)), mix).reshape(out.shape)
        elif bgr:
            cv2.cvtColor(cv2.resize(pixels, (columns, rows)), cv2.COLOR_BGR2RGB, out)
        else:
            cv2.resize(pixels, (columns, rows), out)

    def _reused(self, name: str, shape: tuple[int, ...]) -> NDArray[Any]:
        """A fresh array for every frame would spend longer in page faults than in use."""
        array: NDArray[Any] | None = getattr(self._arrays, name, None)
        if array is None or array.shape != shape:
            array = np.empty(shape, self.dtype)
            setattr(self._arrays, name, array)
        return array


@functools.lru_cache(maxsize=64)
def _strip_count(height: int, resized_height: int, row_bytes: int) -> int:
    """Small strips stay in the cache, and OpenCV does them on the calling thread. Its own threads would spin on
    afterwards, and take a core from the network.

    When shrinking, strips that divide both heights read no row of their neighbours, so the result is the same.
    """
    common = math.gcd(height, resized_height) if height >= resized_height else 1
    counts = (count for count in range(1, common + 1) if common % count == 0)
    return next((count for count in counts if height * row_bytes <= count * STRIP_BYTES), common)
