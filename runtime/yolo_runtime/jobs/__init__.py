"""Detecting over files, folders, videos and streams, with decoding running ahead of inference."""

import functools
import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from yolo_runtime.detections import CONF, IOU, Detections, class_ids_of
from yolo_runtime.detector import Detector, check_thresholds
from yolo_runtime.engines.diagnosis import INSTALL
from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Failure, Frame, Media
from yolo_runtime.images import Pixels, read_image
from yolo_runtime.jobs.inputs import list_sources
from yolo_runtime.support.files import StrPath
from yolo_runtime.support.threads import map_ahead, usable_cores

RECONNECT_SECONDS = 30.0


@dataclass(frozen=True)
class Filter:
    """Which detections to keep. `classes` holds names or ids; empty keeps all."""

    conf: float = CONF
    iou: float = IOU
    classes: Sequence[str | int] = ()

    def __post_init__(self) -> None:
        check_thresholds(self.conf, self.iou)

    def class_ids(self, names: Sequence[str]) -> list[int]:
        return class_ids_of(self.classes, names) or list(range(len(names)))


@dataclass(frozen=True)
class Result:
    frame: Frame
    found: Detections

    def record(self) -> dict[str, Any]:
        """One line of `yolo-detect --json`."""
        return {"source": self.frame.source.label, "frame": self.frame.index, "detections": self.found.records()}


def detect_all(
    detector: Detector,
    inputs: StrPath | Iterable[StrPath],
    keep: Filter | None = None,
    *,
    reconnect: float = RECONNECT_SECONDS,
    workers: int = 1,
) -> Generator[Result | Failure]:
    """Yield a `Result` per frame in input order, and a `Failure` for each source that cannot be read.

    `workers` frames are detected at once. On a CPU, one per core with `Detector(threads=1)` gives the best rate.
    """
    return detect_sources(detector, list_sources(inputs), keep or Filter(), reconnect, workers)


def detect_sources(
    detector: Detector, sources: Iterable[Media], keep: Filter, reconnect: float, workers: int
) -> Generator[Result | Failure]:
    class_ids, readers = keep.class_ids(detector.names), min(8, usable_cores())

    def detect(items: Generator[Frame | Failure], *, live: bool = False) -> Iterator[Result | Failure]:
        waiting: deque[Frame | Failure] = deque()

        def pixels() -> Iterator[Pixels]:
            for item in items:
                waiting.append(item)
                if isinstance(item, Frame):
                    yield item.pixels[..., ::-1] if detector.bgr else item.pixels

        one = functools.partial(detector, conf=keep.conf, iou=keep.iou)
        answers: Iterator[Detections]
        if live:  # the other two hold each answer until a later frame has started
            answers = map(one, pixels())
        elif workers > 1:
            answers = map_ahead(one, pixels(), workers, workers)
        else:
            answers = detector.stream(pixels(), keep.conf, keep.iou)
        with closing(items):
            for found in answers:
                while isinstance(item := waiting.popleft(), Failure):
                    yield item
                yield Result(item, found.only(class_ids) if keep.classes else found)
        yield from (item for item in waiting if isinstance(item, Failure))

    for is_image, group in itertools.groupby(sources, lambda source: source.kind == "image"):
        if is_image:
            yield from detect(map_ahead(_read_image, group, readers, readers))
            continue
        for source in group:
            try:
                from yolo_runtime.jobs.video import read_video

                frames, live = read_video(source, reconnect)
            except ModuleNotFoundError:
                yield Failure(source, f"{source.label}: not an image, and video needs av; {INSTALL.format('video')}")
            except YoloError as error:
                yield Failure(source, str(error))
            else:
                yield from detect(_until_failure(source, frames), live=live)


def _read_image(source: Media) -> Frame | Failure:
    try:
        return Frame(source, 0, read_image(source.location))
    except YoloError as error:
        return Failure(source, str(error))


def _until_failure(source: Media, frames: Generator[Frame]) -> Generator[Frame | Failure]:
    try:
        yield from frames
    except YoloError as error:
        yield Failure(source, str(error))
