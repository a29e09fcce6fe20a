"""Running one stage of a job in threads beside the next, in order and in bounded memory."""

import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def map_ahead(function: Callable[[T], R], items: Iterable[T], threads: int, depth: int) -> Generator[R]:
    """Like `map`, working up to `depth` items ahead of the reader."""
    pool = ThreadPoolExecutor(threads, "yolo-read")
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def start_daemon(function: Callable[[T], R], item: T) -> Future[R]:
    """Like a pool's `submit`, for a call that may stall: the program does not wait for it at exit."""
    future: Future[R] = Future()

    def run() -> None:
        try:
            future.set_result(function(item))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, name="yolo-daemon", daemon=True).start()
    return future


class BackgroundWorker:
    """Runs calls in order on one thread, at most `depth` behind the caller. Closing it finishes them all.

    No call runs after one has failed: FFmpeg crashes if it is given more to write after an error.
    """

    def __init__(self, depth: int) -> None:
        self._pool = ThreadPoolExecutor(1, "yolo-write")
        self._pending: deque[Future[None]] = deque()
        self._depth = depth
        self._failed = False

    def call(self, function: Callable[[T], None], item: T) -> None:
        self._pending.append(self._pool.submit(self._run, function, item))
        while self._pending and (len(self._pending) > self._depth or self._pending[0].done()):
            self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        for future in self._pending:
            future.result()

    def _run(self, function: Callable[[T], None], item: T) -> None:
        if self._failed:
            return
        try:
            function(item)
        except BaseException:
            self._failed = True
            raise
