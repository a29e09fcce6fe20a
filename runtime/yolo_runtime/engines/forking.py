"""Keeping an engine usable across a fork, which is how servers such as gunicorn start their workers."""

import ctypes
import os
import threading
import weakref
from dataclasses import replace

from yolo_runtime.choices import Provider
from yolo_runtime.engines.engine import Engine, EngineOptions
from yolo_runtime.engines.providers import PROVIDERS, open_engine
from yolo_runtime.errors import YoloError
from yolo_runtime.metadata import read_info

_holders: weakref.WeakSet["EngineHolder"] = weakref.WeakSet()


class EngineHolder:
    """A forked child inherits an engine without its threads, so it opens one of its own on first use."""

    def __init__(self, asked: Provider | None, options: EngineOptions) -> None:
        self.asked = asked
        self.options = replace(options, path=options.path.absolute())
        self.provider, engine = open_engine(asked, options)
        self._engine: Engine | None = engine
        self._lock = threading.Lock()
        _holders.add(self)

    @property
    def engine(self) -> Engine:
        return self._engine or self._reopen()

    def abandon(self) -> None:
        """Never free the inherited engine, even at exit: its destructor would wait for threads that are gone."""
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._engine))
        self._engine = None
        self._lock = threading.Lock()

    def _reopen(self) -> Engine:
        path = self.options.path
        if PROVIDERS[self.provider].on_gpu:
            raise YoloError(f"{path}: CUDA does not survive a fork; build the Detector in the child, or use spawn")
        with self._lock:
            if self._engine is None:
                if read_info(path) != self.options.info:
                    raise YoloError(f"{path}: it has changed since the parent process loaded it; restart the parent")
                self._engine = open_engine(self.provider, self.options)[1]
            return self._engine


def _abandon_all() -> None:
    for holder in _holders:
        holder.abandon()


if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_abandon_all)
