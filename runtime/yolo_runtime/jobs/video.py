"""Decoding video files, cameras and streams through av."""

import itertools
import logging
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.sidedata.sidedata import SideDataContainer
from av.video.reformatter import VideoReformatter

from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Frame, Media
from yolo_runtime.images import MAX_PIXELS, Pixels
from yolo_runtime.support.threads import map_ahead

log = logging.getLogger("yolo")
TIMEOUT = 10.0  # seconds of silence after which a connection counts as lost
CAMERA_FORMAT = {"darwin": "avfoundation", "win32": "dshow"}.get(sys.platform, "v4l2")
CAMERA_OPTIONS = {"avfoundation": {"framerate": "30"}}  # its default of 29.97 is one that Macs' cameras refuse
URL_OPTIONS = {"rtsp_transport": "tcp", "pattern_type": "none"}  # or the %20d of my%20dog.jpg would be a frame number
SIZE_SAYS_NOTHING = {"hls", "dash", "sdp", "mpjpeg"}  # formats whose length, if any, is not that of the video
ENDLESS_SIZE = 2**31 - 1  # what some cameras give as their Content-Length
STATES_DURATION = {"mov", "matroska", "flv"}  # for other formats FFmpeg estimates one
ONE_THREAD_PIXELS = 1920 * 1088  # one thread keeps up with a live stream this large; more only cost the detector time
USUAL_RATE = Fraction(25)


@dataclass(frozen=True)
class Probe:
    """What a URL or a camera turned out to be. With neither field set, it is a recording."""

    image: bytes | None = None
    live: InputContainer | None = None


def probe(source: Media) -> Probe:
    """A live source is left open. A recording is closed, as its turn may be long in coming."""
    container = _open(source)
    if source.kind == "camera":
        return Probe(live=container)
    if container.format.name == "image2" or container.format.name.endswith("_pipe"):
        packets = list(itertools.islice(_packet_contents(container), 2))  # a second picture makes it a stream
        if len(packets) < 2:
            container.close()
            return Probe(image=b"".join(packets))
    has_end = 0 < (container.size or 0) < ENDLESS_SIZE and container.format.name not in SIZE_SAYS_NOTHING
    if container.duration or has_end:
        container.close()
        return Probe()
    return Probe(live=container)


def read_recording(source: Media, every: int) -> Generator[Frame]:
    """Every `every`th frame, decoded a few ahead of the reader. One that is cut short ends in a refusal."""
    with _open(source) as container:
        frames = _recorded_frames(source, container, every)
        with closing(map_ahead(lambda _: next(frames, None), itertools.count(), threads=1, depth=4)) as ahead:
            yield from iter(ahead.__next__, None)


def read_live(
    source: Media, container: InputContainer, every: int, reconnect: float, stopped: threading.Event
) -> Iterator[Callable[[], Frame]]:
    """Yield a call that makes each frame, so that those which are dropped are never converted to RGB.

    A source that is lost is tried again for `reconnect` seconds, and then refused.
    """
    reformatter = VideoReformatter()

    def frame(picture: av.VideoFrame, index: int, clock: float) -> Frame:
        pixels, _ = _upright(picture, reformatter)
        return Frame(source, index, pixels, Fraction(clock), USUAL_RATE)

    for index, picture in enumerate(_reconnecting(source, container, reconnect, stopped)):
        if index % every == 0:
            yield partial(frame, picture, index, time.time())


def frame_count(source: Media) -> int | None:
    """How many frames a video file says it has."""
    try:
        with _open(source) as container:
            return container.streams.video[0].frames or None
    except YoloError:
        return None


def comment(path: Path) -> str | None:
    """A video file's comment tag."""
    try:
        with _open_file(path) as container:
            return container.metadata.get("comment")
    except av.FFmpegError:
        return None


def _open(source: Media) -> InputContainer:
    try:
        if source.kind == "video":
            container = _open_file(Path(source.location))
        elif source.kind == "camera":
            numbered = source.location.isdecimal() and CAMERA_FORMAT == "v4l2"
            device = f"/dev/video{source.location}" if numbered else source.location
            container = av.open(device, format=CAMERA_FORMAT, options=CAMERA_OPTIONS.get(CAMERA_FORMAT))
        else:
            container = av.open(source.location, options=URL_OPTIONS, timeout=TIMEOUT)
    except (av.FFmpegError, ValueError) as error:
        cause = getattr(error, "strerror", None) or "unsupported"
        raise YoloError(f"{source.label}: cannot be opened as an image or video ({cause}); check it") from None
    if not container.streams.video or container.format.name == "tty":  # FFmpeg would render a text file as video
        container.close()
        raise YoloError(f"{source.label}: it holds no image or video; check it")
    return container


def _open_file(path: Path) -> InputContainer:
    """A playlist posing as a video must not reach the network."""
    return av.open(f"file:{path.absolute()}", options={"protocol_whitelist": "file"})


def _packet_contents(container: InputContainer) -> Iterator[bytes]:
    """A reply of no stated length ends in an error even when it is whole, so Pillow is left to judge."""
    with suppress(av.FFmpegError):
        yield from filter(None, map(bytes, container.demux()))


def _video_stream(container: InputContainer, *, live: bool) -> av.VideoStream:
    stream = container.streams.video[0]
    codec = stream.codec_context
    codec.thread_type = "SLICE" if live else "AUTO"  # frame threads hold frames back
    if live and codec.width * codec.height <= ONE_THREAD_PIXELS:
        codec.thread_count = 1
    codec.options["max_pixels"] = str(MAX_PIXELS)
    return stream


def _upright(picture: av.VideoFrame, reformatter: VideoReformatter) -> tuple[Pixels, bool]:
    """RGB, turned and mirrored as a player shows it, and whether that swapped its sides."""
    pixels = reformatter.reformat(picture, format="rgb24", threads=1).to_ndarray()
    # picture.side_data would make a reference cycle, which keeps every frame's memory until the collector runs.
    matrix = SideDataContainer(picture).get("DISPLAYMATRIX")  # type: ignore[call-arg]
    a, b, _, c, d = (1, 0, 0, 0, 1) if matrix is None else np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
    swapped = abs(b) > abs(a)  # the stored (x, y) is shown at (ax + cy, bx + dy)
    if swapped:
        pixels = pixels.swapaxes(0, 1)
    across, down = (c, b) if swapped else (a, d)
    pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    return np.ascontiguousarray(pixels, np.uint8), swapped


def _recorded_frames(source: Media, container: InputContainer, every: int) -> Iterator[Frame]:
    stream = _video_stream(container, live=False)
    stated_rate = stream.average_rate or stream.guessed_rate or USUAL_RATE
    rate = Fraction(stated_rate.numerator, stated_rate.denominator)  # av has a type of its own for ratios
    stated_aspect = stream.sample_aspect_ratio
    aspect = Fraction(stated_aspect.numerator, stated_aspect.denominator) if stated_aspect else None
    start = Fraction(container.start_time or 0, av.time_base)
    reformatter = VideoReformatter()
    for index, picture in enumerate(_whole_recording(source, container, rate)):
        if index % every:
            continue
        pixels, swapped = _upright(picture, reformatter)
        moment = index / rate
        if picture.pts is not None and picture.time_base:
            moment = max(Fraction(0), picture.pts * picture.time_base - start)
        yield Frame(source, index, pixels, moment, rate / every, 1 / aspect if aspect and swapped else aspect)


def _whole_recording(source: Media, container: InputContainer, rate: Fraction) -> Iterator[av.VideoFrame]:
    """FFmpeg ends a cut file without complaint, so its packets are held against the duration in its header."""
    stream = container.streams.video[0]
    count = 0
    reached = 0.0
    try:
        for packet in container.demux():  # sound too, which may go on longer than the picture
            stamp = packet.dts if packet.pts is None else packet.pts
            if stamp is not None and packet.time_base:
                reached = max(reached, float((stamp + (packet.duration or 0)) * packet.time_base))
            for picture in stream.decode(packet) if packet.stream is stream else ():
                count += 1
                yield picture
    except av.FFmpegError as error:
        raise YoloError(f"{source.label}: damaged after {count} frames ({error.strerror}); replace it") from None
    stated = _stated_seconds(container)
    if reached < stated - 2 / rate - 0.1:  # not every format says how long its last frame lasts
        raise YoloError(f"{source.label}: it ends after {reached:.1f} of {stated:.1f} seconds; replace it")


def _stated_seconds(container: InputContainer) -> float:
    stream = container.streams.video[0]
    if container.format.name == "avi":  # FFmpeg shrinks a cut AVI's duration to fit, but not its count of frames
        return float(stream.frames * (stream.time_base or 0))
    is_stated = container.format.name.partition(",")[0] in STATES_DURATION
    return (container.duration or 0) / av.time_base if is_stated else 0


def _reconnecting(
    source: Media, first: InputContainer, reconnect: float, stopped: threading.Event
) -> Iterator[av.VideoFrame]:
    unread = [first]
    heard = time.monotonic()
    while True:
        try:
            with unread.pop() if unread else _open(source) as container:
                for picture in container.decode(_video_stream(container, live=True)):
                    if stopped.is_set():
                        return
                    heard = time.monotonic()
                    yield picture
            log.warning("%s: the stream ended; reconnecting", source.label)
        except (av.FFmpegError, YoloError):
            log.debug("%s: no connection", source.label)
        if time.monotonic() - heard > reconnect:
            raise YoloError(f"{source.label}: lost, and not back within {reconnect:g} s; check it")
        if stopped.wait(min(0.5, reconnect / 4)):
            return
