"""Reading the sources that end, one after another, and setting aside those that do not."""

import io
import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING

from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Failure, Frame, Media
from yolo_runtime.images import read_image
from yolo_runtime.support.packages import INSTALL
from yolo_runtime.support.threads import map_ahead, start_daemon, usable_cores

if TYPE_CHECKING:
    from yolo_runtime.jobs.video import Probe

RECONNECT_SECONDS = 30.0
PROBED_AHEAD = 32  # URLs and cameras


@dataclass(frozen=True)
class Pace:
    every: int = 1  # use one frame in this many of a video or stream
    reconnect: float = RECONNECT_SECONDS

    def __post_init__(self) -> None:
        if self.every < 1:
            raise YoloError(f"every: {self.every} is out of range; use 1 or more")
        if not self.reconnect >= 0:
            raise YoloError(f"reconnect: {self.reconnect} is out of range; use 0 or more seconds")


@dataclass(frozen=True)
class Remote:
    """A URL or a camera, which is being opened in the background."""

    source: Media
    probe: "Future[Probe]"

    @property
    def is_live(self) -> bool:
        """Whether it is known by now to be live."""
        return self.probe.done() and not self.probe.exception() and self.probe.result().live is not None

    def read_recorded(self, pace: Pace) -> Iterator[Frame]:
        image = self.probe.result().image
        if image is None:
            yield from _read_recording(self.source, pace)
        else:
            yield Frame(self.source, 0, read_image(io.BytesIO(image), self.source.label))

    def read_live(self, pace: Pace, stopped: threading.Event) -> Iterator[Callable[[], Frame]]:
        from yolo_runtime.jobs.video import read_live

        container = self.probe.result().live
        assert container is not None
        return read_live(self.source, container, pace.every, pace.reconnect, stopped)


class Reader:
    """`in_order` reads all that ends. It leaves in `set_aside` the live sources, and any still opening beside them."""

    def __init__(self, sources: Sequence[Media], pace: Pace) -> None:
        self.set_aside: list[Remote] = []
        self._sources = sources
        self._pace = pace
        self._unprobed = (source for source in sources if not source.is_file)
        self._probing: deque[Remote] = deque()

    def in_order(self) -> Generator[Frame | Failure]:
        readers = min(8, usable_cores())
        for is_image, group in itertools.groupby(self._sources, lambda source: source.kind == "image"):
            if is_image:
                yield from map_ahead(_read_image, group, readers, readers)
                continue
            for source in group:
                try:
                    yield from _read_recording(source, self._pace) if source.is_file else self._read_next_remote()
                except YoloError as error:
                    yield Failure(source, str(error))

    def _read_next_remote(self) -> Iterator[Frame]:
        for source in itertools.islice(self._unprobed, PROBED_AHEAD - len(self._probing)):
            self._probing.append(Remote(source, start_daemon(_probe, source)))
        remote = self._probing.popleft()
        while not remote.probe.done() and not self.set_aside:  # one that stalls must not keep a live one waiting
            opening = [other.probe for other in self._probing if not other.probe.done()]
            if any(other.is_live for other in self._probing):
                break
            wait([remote.probe, *opening], return_when=FIRST_COMPLETED)
        if not remote.probe.done() or remote.is_live:
            self.set_aside.append(remote)
        else:
            yield from remote.read_recorded(self._pace)


def _read_image(source: Media) -> Frame | Failure:
    try:
        return Frame(source, 0, read_image(source.location))
    except YoloError as error:
        return Failure(source, str(error))


def _read_recording(source: Media, pace: Pace) -> Iterator[Frame]:
    with _needing_av(source):
        from yolo_runtime.jobs.video import read_recording
    return read_recording(source, pace.every)


def _probe(source: Media) -> "Probe":
    with _needing_av(source):
        from yolo_runtime.jobs.video import probe
    return probe(source)


@contextmanager
def _needing_av(source: Media) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise YoloError(f"{source.label}: not an image file, and video needs av; {INSTALL.format('video')}") from error
