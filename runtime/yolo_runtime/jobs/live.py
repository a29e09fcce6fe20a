"""Sharing one detector fairly between live sources. Each has a thread that keeps only its newest frame."""

import itertools
import operator
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from typing import Generic, TypeVar

from yolo_runtime.errors import YoloError
from yolo_runtime.frames import Failure, Frame
from yolo_runtime.jobs.reading import Pace, Remote
from yolo_runtime.support.threads import map_ahead, start_daemon, usable_cores

R = TypeVar("R")
MakeFrame = Callable[[], Frame]
CLOSING_SECONDS = 0.5  # how long to wait for the sources to hang up; one that has stalled is left behind


@dataclass(eq=False)
class _Feed:
    remote: Remote
    newest: MakeFrame | None = None
    busy: bool = False  # a frame of its is being detected; one at a time keeps its results in order
    last_turn: int = 0


class LiveJob(Generic[R]):
    """Up to `workers` calls of `detect` run at once, each on the newest frames of up to `batch` sources."""

    def __init__(
        self, remotes: Sequence[Remote], pace: Pace, detect: Callable[[list[Frame]], list[R]], workers: int, batch: int
    ) -> None:
        self._feeds = [_Feed(remote) for remote in remotes]
        self._pace = pace
        self._detect = detect
        self._workers = workers
        self._batch = batch
        self._turns = itertools.count(1)
        self._changed = threading.Condition()  # guards the feeds and both tables, and tells of any progress
        self._stopped = threading.Event()
        self._reading: dict[_Feed, Future[None]] = {}
        self._detecting: dict[Future[list[R]], list[_Feed]] = {}

    def results(self) -> Generator[R | Failure]:
        """Yield results as they come, until every source has ended or is lost."""
        with self._changed:
            for feed in self._feeds:
                self._reading[feed] = start_daemon(self._read, feed)
                self._reading[feed].add_done_callback(self._wake)
        try:
            with ThreadPoolExecutor(self._workers, "yolo-detect") as pool:
                while self._reading:
                    yield from self._step(pool)
        finally:
            self._stopped.set()
            self._wake()
            wait(self._reading.values(), CLOSING_SECONDS)

    def _step(self, pool: ThreadPoolExecutor) -> Iterator[R | Failure]:
        with self._changed:
            self._changed.wait_for(lambda: self._answered() or self._next_batch() or self._ended())
            answered = {answer: self._detecting.pop(answer) for answer in self._answered()}
            while feeds := self._next_batch():  # before yielding, so that the detector works while the caller does
                self._start(pool, feeds)
            ended = {feed: self._reading.pop(feed) for feed in self._ended()}
        for answer, feeds in answered.items():
            yield from answer.result()
            for feed in feeds:
                feed.busy = False
        for feed, reading in ended.items():
            try:
                reading.result()
            except YoloError as error:
                yield Failure(feed.remote.source, str(error))

    def _answered(self) -> list[Future[list[R]]]:
        return [answer for answer in self._detecting if answer.done()]

    def _ended(self) -> list[_Feed]:
        return [feed for feed, reading in self._reading.items() if reading.done() and not (feed.newest or feed.busy)]

    def _next_batch(self) -> list[_Feed]:
        """Of the feeds that have a frame, those whose last turn was longest ago."""
        if len(self._detecting) == self._workers:
            return []
        ready = [feed for feed in self._reading if feed.newest and not feed.busy]
        return sorted(ready, key=lambda feed: feed.last_turn)[: self._batch]

    def _start(self, pool: ThreadPoolExecutor, feeds: list[_Feed]) -> None:
        makers = [feed.newest for feed in feeds if feed.newest]
        for feed in feeds:
            feed.newest = None
            feed.busy = True
            feed.last_turn = next(self._turns)
        answer = pool.submit(lambda: self._detect(_make_all(makers)))
        self._detecting[answer] = feeds
        answer.add_done_callback(self._wake)
        self._changed.notify_all()

    def _read(self, feed: _Feed) -> None:
        """A source that was slow to open may turn out to be a recording, of which no frame is dropped."""
        if feed.remote.probe.result().live is not None:
            for make in feed.remote.read_live(self._pace, self._stopped):
                self._offer(feed, make)
            return
        for frame in feed.remote.read_recorded(self._pace):
            with self._changed:
                self._changed.wait_for(lambda: not feed.newest or self._stopped.is_set())
            if self._stopped.is_set():
                return
            self._offer(feed, partial(replace, frame))

    def _offer(self, feed: _Feed, make: MakeFrame) -> None:
        with self._changed:
            feed.newest = make
            if self._next_batch():
                self._changed.notify_all()

    def _wake(self, _: object = None) -> None:
        with self._changed:
            self._changed.notify_all()


def _make_all(makers: Sequence[MakeFrame]) -> list[Frame]:
    """The GPU waits while a batch is converted to RGB, so every core helps."""
    frames = map_ahead(operator.call, makers, usable_cores(), len(makers)) if len(makers) > 1 else [makers[0]()]
    return [replace(frame, interleaved=True) for frame in frames]
