"""One model's detections on labelled images, and what follows from them."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from yolo_runtime.detections import Detections
from yolov3.data.dataset import Dataset, Sample
from yolov3.scoring import Scores, score
from yolov3.scoring.average_precision import ANY_AREA, averages, per_class_cap, precision_curves
from yolov3.scoring.matching import Match, match

AREAS = {"small": (0.0, 32.0**2), "medium": (32.0**2, 96.0**2), "large": (96.0**2, ANY_AREA[1])}  # COCO's, in pixels


@dataclass(frozen=True, eq=False)
class Predictions:
    model: str  # what to call it
    dataset: Dataset
    split: str
    samples: Sequence[Sample]
    found: Sequence[Detections]  # for each sample, in the dataset's classes
    names: Sequence[str]
    conf: float

    @cached_property
    def scores(self) -> Scores:
        return score(self.samples, self.found, self.names, conf=self.conf)

    @cached_property
    def matches(self) -> list[Match]:
        return [match(*pair) for pair in zip(self.samples, self.found, strict=True)]

    @cached_property
    def ap_by_size(self) -> dict[str, tuple[float, float, float]]:
        """AP, AP50 and AP75 for those of `AREAS` that have a labelled box."""
        by_size = {}
        for size, area in AREAS.items():
            precision = precision_curves(self.samples, self.found, len(self.names), per_class_cap(self.samples), area)
            present = precision[0, 0] >= 0
            if present.any():
                by_size[size] = averages(precision[..., present])
        return by_size
