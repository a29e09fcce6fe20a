"""The files of a training run."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import write_text

FORMAT = 1


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def cfg(self) -> Path:
        return self.path / "model.cfg"

    @property
    def names(self) -> Path:
        return self.path / "model.names"

    @property
    def best(self) -> Path:
        return self.path / "best.weights"

    @property
    def last(self) -> Path:
        return self.path / "last.weights"

    @property
    def checkpoint(self) -> Path:
        return self.path / "checkpoint.pt"

    @property
    def settings(self) -> Path:
        return self.path / "settings.json"

    def read_settings(self) -> dict[str, Any]:
        try:
            stored = json.loads(self.settings.read_bytes())
            version, settings = int(stored["format"]), dict(stored["settings"])
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise YoloError(
                f"{self.path}: not a run folder (no readable settings.json); pass yolo-train's --out"
            ) from error
        if version > FORMAT:
            raise YoloError(f"{self.path}: a newer release wrote this run (format {version}); upgrade yolov3-deploy")
        return settings

    def write_settings(self, settings: dict[str, Any]) -> None:
        write_text(self.settings, json.dumps({"format": FORMAT, "settings": settings}, indent=2, default=str) + "\n")

    def weights(self) -> Path:
        """The best weights or, before the first validation, the last."""
        self.read_settings()
        if not self.best.exists() and not self.last.exists():
            raise YoloError(f"{self.path}: this run has saved no weights yet; continue it with yolo-train --resume")
        return self.best if self.best.exists() else self.last
