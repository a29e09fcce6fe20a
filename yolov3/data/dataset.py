"""A checked index of labelled images, whatever format it came from."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.errors import YoloError
from yolo_runtime.images import image_size
from yolov3.data.holdout import HeldOut, held_out_by_hash, held_out_by_permutation, witnesses

MAX_CLASSES = 100_000
SPLIT_WORDS = {"trainval": "trainval", "train": "train", "training": "train", "test": "test", "testing": "test"}
SPLIT_WORDS |= dict.fromkeys(["val", "valid", "validation"], "val")


class Label(NamedTuple):
    class_id: int
    box: Sequence[float]  # xyxy
    ignored: bool = False  # COCO's crowds and VOC's difficult objects: never trained on, never counted as missed


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    path: Path
    width: int
    height: int
    boxes: NDArray[np.float32]  # (n, 4) xyxy in the upright image's pixels
    class_ids: NDArray[np.int64]
    ignored: NDArray[np.bool_]


@dataclass
class Dataset:
    """Readers fill one in through `add`. `names` is empty where the format has none and nobody gave any."""

    origin: Path
    names: Sequence[str]
    splits: dict[str, list[Sample]] = field(default_factory=dict)
    dropped: dict[Path, int] = field(default_factory=dict)  # boxes with no area inside their image
    files: list[Path] = field(default_factory=list)  # the JSON files read, which no output may replace
    unlabelled: int = 0  # images with no label file, which count as background
    held_out: HeldOut = "hash"

    @property
    def classes(self) -> int:
        every = (int(sample.class_ids.max(initial=0)) for samples in self.splits.values() for sample in samples)
        return len(self.names) or max(every) + 1

    def add(
        self,
        split: str,
        image: Path,
        labels: Sequence[Label],
        place: str,
        *,
        relative: bool = False,
        stated_size: tuple[float, float] = (0, 0),
    ) -> None:
        """Index one image. `relative` boxes are fractions of its size, and `place` is where it was listed."""
        try:
            width, height = image_size(image)
        except YoloError as error:
            raise YoloError(f"{place}: {error}") from error
        if all(stated_size) and stated_size != (width, height):
            raise YoloError(
                f"{place}: the labels are for {stated_size[0]:g} x {stated_size[1]:g} pixels, but {image.name} is "
                f"{width} x {height} when upright; label the image as it is now, or undo its resizing or EXIF rotation"
            )
        corner = np.array([width, height, width, height], np.float32)
        given = np.array([label.box for label in labels], np.float64).reshape(-1, 4) * (corner if relative else 1)
        boxes = np.minimum(np.maximum(given, 0), corner).astype(np.float32)
        real = (boxes[:, 2] > boxes[:, 0]) & (boxes[:, 3] > boxes[:, 1])
        if not real.all():
            self.dropped[image] = len(labels) - int(real.sum())
        class_ids = np.array([label.class_id for label in labels], np.int64)
        ignored = np.array([label.ignored for label in labels], bool)
        sample = Sample(image, width, height, boxes[real], class_ids[real], ignored[real])
        self.splits.setdefault(split, []).append(sample)

    def class_id(self, text: str, place: str) -> int:
        value, classes = number(text, place), len(self.names) or MAX_CLASSES
        if not value.is_integer() or not 0 <= value < classes:
            raise YoloError(f"{place}: class id {text[:20]} is not one of 0 to {classes - 1}; correct it or the names")
        return int(value)

    def split(self, name: str) -> list[Sample]:
        """The images of a split, or of `all`. With no validation split, a tenth of `train` becomes one."""
        name = SPLIT_WORDS.get(name.lower(), name.lower())
        if name == "all":
            return list({sample.path: sample for samples in self.splits.values() for sample in samples}.values())
        if name in ("train", "val") and "val" not in self.splits and len(self.splits.get("train", ())) > 1:
            samples = sorted(self.splits["train"], key=lambda sample: (sample.path.name, sample.path))
            if self.held_out == "format-1":
                chosen = held_out_by_permutation(len(samples))
            else:
                chosen = held_out_by_hash([one.path for one in samples], [not one.ignored.all() for one in samples])
            return [sample for sample, held in zip(samples, chosen, strict=True) if held == (name == "val")]
        if name not in self.splits:
            raise YoloError(
                f"{self.origin}: it has no {name} split, only {', '.join(self.splits)}; add one, or use those"
            )
        return self.splits[name]

    def class_counts(self, split: str) -> NDArray[np.int64]:
        class_ids = [sample.class_ids[~sample.ignored] for sample in self.split(split)]
        return np.bincount(np.concatenate(class_ids), minlength=self.classes)

    def summary(self) -> list[str]:
        """What was read, and what was left out."""
        lines = [f"data: {self.origin}, with {self.classes} classes"]
        for name, samples in self.splits.items():
            lines.append(f"  {name}: {len(samples)} images, {sum(len(sample.boxes) for sample in samples)} boxes")
        return lines

    def trained_on(self) -> dict[str, str]:
        """A record for a model trained on this, by which scoring knows the data again wherever it then lies."""
        rule = "none" if "val" in self.splits else self.held_out
        return {"held_out": rule, "images": witnesses([sample.path for sample in self.split("train")])}


def number(text: object, place: str) -> float:
    """Read one finite number of a label."""
    try:
        value = float(str(text))
    except ValueError:
        value = math.nan
    if not abs(value) < 1e9:
        raise YoloError(f"{place}: {str(text)[:20]!r} is not a number; correct it (decimals take a point)")
    return value


def split_named(*names: str) -> str | None:
    """The split that a name such as `2007_val` or `instances_train2017` speaks of."""
    words = (word for name in names for word in reversed(re.findall("[a-z]+", name.lower())))
    return next((SPLIT_WORDS[word] for word in words if word in SPLIT_WORDS), None)
