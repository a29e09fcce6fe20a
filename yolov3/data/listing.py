"""What a reader of one format gives: each image's labels as they were written, before any image is opened."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from yolo_runtime.errors import YoloError

Label = tuple[int, float, float, float, float, bool]  # class id, x1, y1, x2, y2, ignored
LARGEST = 1e9


class Entry(NamedTuple):
    split: str
    image: Path
    labels: list[Label]
    source: Path  # the file that holds the labels
    place: str  # where a message should point
    stated_size: tuple[float, float] = (0, 0)


@dataclass(frozen=True)
class Listing:
    format: str
    names: Sequence[str]
    entries: list[Entry]
    in_fractions: bool = False  # of the image's size, and otherwise in pixels


class Notes(dict[str, list[Path]]):
    """The files of which each remark is true, once for each time. A remark starts with the noun to be counted."""

    def add(self, remark: str, *paths: Path) -> None:
        if paths:
            self.setdefault(remark, []).extend(paths)


def number(text: object, place: str) -> float:
    """Read one finite number of a label."""
    try:
        value = float(text)  # type: ignore[arg-type]
    except (ValueError, TypeError, OverflowError):
        value = math.nan
    if not -LARGEST < value < LARGEST:
        raise YoloError(f"{place}: {str(text)[:20]!r} is not a number; correct it (decimals take a point)")
    return value


def class_id(text: str, ids: Sequence[int], place: str) -> int:
    """`ids` holds the dataset's class id for each number that this file may use."""
    value = number(text, place)
    if not value.is_integer() or not 0 <= value < len(ids):
        raise YoloError(f"{place}: class id {text[:20]} is not one of 0 to {len(ids) - 1}; correct it or the names")
    return ids[int(value)]
