"""Writing annotated frames as a video with the source's timing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from av.container import OutputContainer
from av.video.reformatter import ColorRange, Colorspace, VideoReformatter

from yolo_runtime.frames import Frame
from yolo_runtime.images import Pixels
from yolo_runtime.support.files import replacing

TIME_BASE = Fraction(1, 90_000)
# Encoding costs more than a small detector. These two tools win back a fifth of the fastest preset's size, cheaply.
ENCODER_OPTIONS = {"preset": "ultrafast", "crf": "23", "x264-params": "cabac=1:deblock=1"}
BT709 = 1  # H.264's code for these primaries, this transfer curve and this matrix


@contextmanager
def video_writer(path: Path, first: Frame, comment: str) -> Iterator[Callable[[Frame, Pixels], None]]:
    """Yield a function that appends a picture at its frame's time. Frames are upright, so no rotation is stored."""
    with replacing(path) as scratch, av.open(f"file:{scratch}", "w", format="mp4") as container:
        container.metadata["comment"] = comment
        encoder = _Encoder(container, first)
        yield encoder.append
        encoder.encode(None)


class _Encoder:
    def __init__(self, container: OutputContainer, first: Frame) -> None:
        self._container = container
        self._stream = _add_stream(container, first)
        self._reformatter = VideoReformatter()
        self._start = first.time or 0
        self._frame_ticks = round(1 / (first.rate or 25) / TIME_BASE)
        self._latest_tick = -1

    def append(self, frame: Frame, pixels: Pixels) -> None:
        picture = self._reformatter.reformat(
            av.VideoFrame.from_numpy_buffer(pixels, "rgb24"),
            self._stream.codec_context.width,
            self._stream.codec_context.height,
            "yuv420p",
            dst_colorspace=Colorspace.ITU709,
            dst_color_range=ColorRange.MPEG,
            interpolation="AREA",
            threads=1,
        )
        tick = round(((frame.time or 0) - self._start) / TIME_BASE)
        self._latest_tick = max(self._latest_tick + 1, tick)
        picture.pts = self._latest_tick
        picture.time_base = TIME_BASE
        self.encode(picture)

    def encode(self, picture: av.VideoFrame | None) -> None:
        """`None` flushes the encoder."""
        for packet in self._stream.encode(picture):
            packet.duration = self._frame_ticks  # only the last frame's is kept
            self._container.mux(packet)


def _add_stream(container: OutputContainer, first: Frame) -> av.VideoStream:
    height, width, _ = first.pixels.shape
    stream = container.add_stream("h264", first.rate, options=ENCODER_OPTIONS)
    stream.time_base = TIME_BASE
    codec = stream.codec_context
    codec.width = width + width % 2  # 4:2:0 needs even sides
    codec.height = height + height % 2
    codec.pix_fmt = "yuv420p"
    codec.time_base = TIME_BASE
    codec.colorspace = codec.color_primaries = codec.color_trc = BT709  # untagged, players guess from the size
    codec.color_range = ColorRange.MPEG
    if first.pixel_aspect:
        codec.sample_aspect_ratio = first.pixel_aspect
    return stream
