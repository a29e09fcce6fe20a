"""Timing several contenders in interleaved rounds, so that a change in the machine's load falls on them all."""

import time
from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import numpy as np

K = TypeVar("K", bound=Hashable)
ROUNDS = 8
WARM_UP_CALLS = 5  # enough for a shape to be compiled or captured
SETTLE_SECONDS = 0.03  # for the last contender's idle threads to stop spinning


def interleaved(calls: Mapping[K, Callable[[], object]], seconds: float) -> dict[K, list[float]]:
    """Each call's durations in milliseconds, over about `seconds` of its own. A turn's first call is not counted."""
    for call in calls.values():
        for _ in range(WARM_UP_CALLS):
            call()
    times: dict[K, list[float]] = {key: [] for key in calls}
    for _ in range(ROUNDS):
        for key, call in calls.items():
            time.sleep(min(SETTLE_SECONDS, seconds / ROUNDS))
            call()
            until = time.perf_counter() + seconds / ROUNDS
            ended = 0.0
            while ended < until:
                began = time.perf_counter()
                call()
                ended = time.perf_counter()
                times[key].append(1000 * (ended - began))
    return times


def summarise(milliseconds: list[float], images_per_call: int) -> dict[str, float]:
    p50, p95, p99 = np.percentile(milliseconds, [50, 95, 99]).round(3).tolist()
    rate = round(1000 * images_per_call * len(milliseconds) / sum(milliseconds), 1)
    return {"p50_ms": p50, "p95_ms": p95, "p99_ms": p99, "images_per_second": rate, "calls": len(milliseconds)}
