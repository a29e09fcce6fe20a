"""Writing annotated frames as a video with the source's timing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from fractions import Fraction
from pathlib import Path

import av
from PIL import Image

from yolo_runtime.frames import Frame
from yolo_runtime.support.files import replacing

TIME_BASE = Fraction(1, 90_000)


@contextmanager
def video_writer(path: Path, first: Frame) -> Iterator[Callable[[Frame, Image.Image], None]]:
    """Yield a function that appends a picture at its time. Frames are upright, so no rotation is stored."""
    with replacing(path) as scratch, av.open(f"file:{scratch}", "w", format="mp4") as container:
        stream = container.add_stream("h264", first.rate, options={"preset": "veryfast", "crf": "20"})
        stream.height, stream.width = (side + side % 2 for side in first.pixels.shape[:2])  # 4:2:0 needs even sides
        stream.pix_fmt, stream.time_base, stream.codec_context.time_base = "yuv420p", TIME_BASE, TIME_BASE
        if first.pixel_aspect:
            stream.codec_context.sample_aspect_ratio = first.pixel_aspect
        latest = -1

        def mux(picture: av.VideoFrame | None) -> None:
            for packet in stream.encode(picture):
                packet.duration = round(1 / (first.rate or 25) / TIME_BASE)  # only the last frame's is kept
                container.mux(packet)

        def append(frame: Frame, image: Image.Image) -> None:
            nonlocal latest
            picture = av.VideoFrame.from_image(image)  # type: ignore[no-untyped-call]
            latest = max(latest + 1, round(((frame.time or 0) - (first.time or 0)) / TIME_BASE))
            picture.pts, picture.time_base = latest, TIME_BASE
            mux(picture)

        yield append
        mux(None)
