"""Holding back notes that the user cannot act on."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def muted(logger: str = "yolo") -> Iterator[None]:
    """Let only errors through; by default from the runtime, whose advice would be about a scratch file."""
    log = logging.getLogger(logger)
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)
