"""Reading video files, cameras and streams through av."""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import closing
from fractions import Fraction
from pathlib import Path
from typing import Any

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import VideoReformatter

from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Frame, Media
from yolo_runtime.images import MAX_PIXELS
from yolo_runtime.support.threads import map_ahead

log = logging.getLogger("yolo")
TIMEOUT = 10.0  # seconds of silence after which a connection counts as lost
CAMERA_FORMAT = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")


def read_video(source: Media, reconnect: float) -> tuple[Generator[Frame], bool]:
    """The source's frames, and whether it is live. A live one that is lost is tried again for `reconnect` seconds."""
    container = _open(source)
    if source.kind == "camera" or (source.kind == "url" and not container.duration):
        return _LiveReader(source, container, reconnect).frames(), True
    return _recorded(source, container), False


def frame_count(source: Media) -> int | None:
    """How many frames a video file says it has."""
    try:
        with _open(source) as container:
            return container.streams.video[0].frames or None
    except YoloError:
        return None


def _open(source: Media) -> InputContainer:
    try:
        if source.kind == "video":  # a playlist posing as a video must not reach the network
            container = av.open(f"file:{Path(source.location).absolute()}", options={"protocol_whitelist": "file"})
        elif source.kind == "camera":
            numbered = source.location.isdecimal() and CAMERA_FORMAT == "v4l2"
            container = av.open(f"/dev/video{source.location}" if numbered else source.location, format=CAMERA_FORMAT)
        else:
            container = av.open(source.location, options={"rtsp_transport": "tcp"}, timeout=TIMEOUT)
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "unsupported"
        raise YoloError(f"{source.label}: cannot be opened as an image or video ({cause}); check it") from None
    if not container.streams.video or container.format.name == "tty":  # FFmpeg would render a text file as video
        container.close()
        raise YoloError(f"{source.label}: it holds no image or video; check it")
    return container


def _decoded(container: InputContainer, threading_kind: str) -> Iterator[av.VideoFrame]:
    stream = container.streams.video[0]
    stream.thread_type = threading_kind
    stream.codec_context.options["max_pixels"] = str(MAX_PIXELS)
    return container.decode(stream)


def _upright(picture: av.VideoFrame, reformatter: VideoReformatter) -> Any:
    pixels = reformatter.reformat(picture, format="rgb24").to_ndarray()
    return np.ascontiguousarray(np.rot90(pixels, round(picture.rotation / 90)))


def _recorded(source: Media, container: InputContainer) -> Generator[Frame]:
    stream, reformatter = container.streams.video[0], VideoReformatter()
    pictures, rate = _decoded(container, "AUTO"), stream.average_rate or stream.guessed_rate or Fraction(25)

    def read(index: int) -> Frame | None:
        try:
            picture = next(pictures, None)
        except av.FFmpegError as error:
            raise YoloError(f"{source.label}: damaged after {index} frames ({error.strerror}); replace it") from None
        if picture is None:
            # FFmpeg ends a cut file without complaint. An edit list drops frames too, but shortens the duration.
            stated = min(stream.frames, (container.duration or 0) / av.time_base * rate)
            if index < 0.9 * stated - 2:
                raise YoloError(f"{source.label}: it ends after {index} of {stream.frames} frames; replace it")
            return None
        moment = picture.pts * picture.time_base if picture.pts is not None and picture.time_base else index / rate
        aspect = stream.sample_aspect_ratio
        aspect = 1 / aspect if aspect and round(picture.rotation / 90) % 2 else aspect
        return Frame(source, index, _upright(picture, reformatter), moment, rate, aspect)

    with container, closing(map_ahead(read, itertools.count(), threads=1, depth=4)) as frames:
        yield from iter(frames.__next__, None)


class _LiveReader:
    """A thread decodes all the time and keeps only the newest picture, so a slow reader never falls behind."""

    def __init__(self, source: Media, container: InputContainer, reconnect: float) -> None:
        self.source, self.container, self.reconnect = source, container, reconnect
        self.changed, self.stopped = threading.Condition(), threading.Event()
        self.newest: tuple[int, float, av.VideoFrame] | None = None
        self.ended = False

    def frames(self) -> Generator[Frame]:
        reformatter, began = VideoReformatter(), time.monotonic()
        threading.Thread(target=self._read, name="yolo-live", daemon=True).start()
        try:
            while True:
                with self.changed:
                    self.changed.wait_for(lambda: self.newest or self.ended)
                    newest, self.newest = self.newest, None
                if newest is None:
                    raise YoloError(f"{self.source.label}: lost, and not back within {self.reconnect:g} s; check it")
                index, moment, picture = newest
                yield Frame(self.source, index, _upright(picture, reformatter), Fraction(moment - began), Fraction(30))
        finally:
            self.stopped.set()

    def _read(self) -> None:
        container: InputContainer | None = self.container
        indices, heard = itertools.count(), time.monotonic()
        try:
            while True:
                try:
                    with container or _open(self.source) as opened:
                        for picture in _decoded(opened, "SLICE"):  # frame threads would hold frames back
                            with self.changed:
                                self.newest = next(indices), (heard := time.monotonic()), picture
                                self.changed.notify()
                            if self.stopped.is_set():
                                return
                    log.warning("%s: the stream ended; reconnecting", self.source.label)
                except (av.FFmpegError, YoloError):
                    log.debug("%s: no connection", self.source.label)
                container = None
                if time.monotonic() - heard > self.reconnect or self.stopped.wait(min(0.5, self.reconnect / 4)):
                    return
        finally:
            with self.changed:
                self.ended = True
                self.changed.notify()
