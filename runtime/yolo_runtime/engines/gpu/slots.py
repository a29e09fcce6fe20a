"""The buffers of one request in flight, and getting host frames into them."""

import math
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.engines.gpu.driver import Event, Gpu, Memory, Stream, is_pinned, pinned_bytes
from yolo_runtime.images import Pixels

PIECE_BYTES = 640 << 10  # a lone frame goes up in pieces, each while the next is being copied
THREADED_BYTES = 8 << 20  # from here on, several threads copy faster than it takes to wake them


class Upload(NamedTuple):
    """Host pixels on their way to the GPU."""

    pixels: Pixels
    rows: NDArray[np.int64] | None = None  # only these, side by side; None for all
    pinned: bool = False  # the GPU fetches it from where it is

    @classmethod
    def of(cls, pixels: Pixels, rows: NDArray[np.int64] | None = None) -> "Upload":
        """Pinned pixels go up whole: picking out `rows` would be a copy on the host."""
        return cls(pixels, pinned=True) if is_pinned(pixels) else cls(pixels, rows)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.pixels.shape if self.rows is None else (len(self.rows), *self.pixels.shape[1:])


class _Piece(NamedTuple):
    source: Upload
    staged: Pixels
    address: int


class Buffers:
    """Pinned and device memory that is used again and again, and only ever grows. Growing loses its contents."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._host: NDArray[np.uint8] = np.empty(0, np.uint8)
        self._device: Memory | None = None

    def host(self, size: int) -> NDArray[np.uint8]:
        if size > len(self._host):
            self._host = pinned_bytes(self._gpu, _roomy(size))
        return self._host[:size]

    def device(self, size: int) -> int:
        if self._device is None or size > self._device.size:
            self._device = None  # freed before its successor is allocated
            self._device = Memory(self._gpu, _roomy(size))
        return self._device.address


class Slot:
    """With two of these, one request's copy and upload overlap the last one's compute."""

    def __init__(self, gpu: Gpu) -> None:
        self.frames = Buffers(gpu)
        self.header = Buffers(gpu)  # the thresholds, and whatever else a provider tells the GPU about a request
        self.results = Buffers(gpu)
        self.uploaded = Event(gpu)
        self.frames_read = Event(gpu)  # after this, the caller may write to its frames again
        self.done = Event(gpu)

    def upload(self, uploads: Sequence[Upload], stream: Stream, copiers: Executor) -> list[int]:
        """Queue the frames, one after another in device memory, and return their addresses."""
        sizes = [math.prod(upload.shape) for upload in uploads]
        base = self.frames.device(sum(sizes))
        addresses = []
        pieces: list[_Piece] = []
        offset = 0
        for upload, size in zip(uploads, sizes, strict=True):
            addresses.append(base + offset)
            if upload.pinned:
                stream.upload(base + offset, upload.pixels)
            else:
                staged = self.frames.host(sum(sizes))[offset : offset + size].reshape(upload.shape)
                count = 1 if len(uploads) > 1 else min(8, -(-size // PIECE_BYTES))
                pieces += _split(_Piece(upload, staged, base + offset), count)
            offset += size
        for piece in copiers.map(_stage, pieces) if sum(sizes) >= THREADED_BYTES else map(_stage, pieces):
            stream.upload(piece.address, piece.staged)
        stream.record(self.uploaded)
        return addresses


class Layout:
    """Where named tensors lie in one block of memory, so that one copy moves several."""

    def __init__(self, tensors: dict[str, tuple[tuple[int, ...], np.dtype[Any]]]) -> None:
        self.tensors = tensors
        self.offsets: dict[str, int] = {}
        self.size = 0
        for name, (shape, dtype) in tensors.items():
            self.offsets[name] = self.size
            self.size += -(-math.prod(shape) * dtype.itemsize // 256) * 256

    def view(self, name: str, memory: NDArray[np.uint8]) -> NDArray[Any]:
        shape, dtype = self.tensors[name]
        return np.ndarray(shape, dtype, memory, self.offsets[name])


def _roomy(size: int) -> int:
    """Rounded up by at most a quarter, so that slowly growing frames do not allocate on every call."""
    step = max(256, 1 << max(0, size.bit_length() - 3))
    return -(-size // step) * step


def _split(whole: _Piece, count: int) -> Iterator[_Piece]:
    pixels, rows, _ = whole.source
    step = -(-len(whole.staged) // count)
    for start in range(0, len(whole.staged), step):
        part = slice(start, start + step)
        source = Upload(pixels[part]) if rows is None else Upload(pixels, rows[part])
        yield _Piece(source, whole.staged[part], whole.address + start * whole.staged.strides[0])


def _stage(piece: _Piece) -> _Piece:
    pixels, rows, _ = piece.source
    if rows is None:
        np.copyto(piece.staged, pixels)
    elif pixels.flags.c_contiguous:
        np.take(pixels, rows, 0, piece.staged, "clip")  # with "raise", numpy goes through a buffer of its own
    else:
        piece.staged[...] = pixels[rows]  # `take` would first make the whole frame contiguous
    return piece
