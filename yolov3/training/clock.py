"""A run's time: how much of `--minutes` is spent, and when a checkpoint is due."""

import math
import time

CHECKPOINT_SECONDS = 30


class Clock:
    def __init__(self, began: float, minutes: float | None, validation_images: int) -> None:
        """`began` is the `time.monotonic()` to count from."""
        self._began = began
        self._budget = 60 * (minutes or math.inf)
        # What is kept back for the last validation and checkpoint, until those have been timed.
        self._reserve = 2 + validation_images * 0.03
        self._saved = self.seconds

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._began

    @property
    def spent(self) -> float:
        """The share of the time for training that has gone."""
        return self.seconds / max(self._budget - self._reserve, self._budget / 2)

    @property
    def checkpoint_is_due(self) -> bool:
        return self.seconds - self._saved > CHECKPOINT_SECONDS

    def note_checkpoint(self) -> None:
        self._saved = self.seconds

    def note_validation(self, started: float) -> None:
        """`started` is what `seconds` read before it."""
        self._reserve = 1 + 1.2 * (self.seconds - started)
