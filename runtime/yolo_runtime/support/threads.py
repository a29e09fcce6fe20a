"""Running one stage of a job in threads beside the next, in order and in bounded memory."""

import os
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
    pool, pending = ThreadPoolExecutor(threads, "yolo-read"), deque[Future[R]]()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > depth:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class BackgroundWorker:
    """Runs calls in order on one thread, at most `depth` behind the caller. Leaving it finishes them all."""

    def __init__(self, depth: int) -> None:
        self._pool, self._pending, self._depth = ThreadPoolExecutor(1, "yolo-write"), deque[Future[None]](), depth

    def call(self, function: Callable[[T], None], item: T) -> None:
        self._pending.append(self._pool.submit(function, item))
        while self._pending and (len(self._pending) > self._depth or self._pending[0].done()):
            self._pending.popleft().result()

    def close(self) -> None:
        self._pool.shutdown()
        for future in self._pending:
            future.result()
