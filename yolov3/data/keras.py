"""keras-yolo3 annotation files: one `path x1,y1,x2,y2,class ...` line per image."""

import re
from collections.abc import Sequence
from pathlib import Path

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import read_lines
from yolov3.data.dataset import Dataset, Label, number, split_named
from yolov3.data.finder import Finder, entries, names_in

LINE = re.compile(r"(.+?\.[A-Za-z]{3,4}\"?)(?:\s+([-+\d].*,.*))?")  # the path may hold spaces


def read_annotations(path: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    """Read a folder's annotation files, or one file and those beside it that differ only in their split's name."""
    folder = path if path.is_dir() else path.parent
    files = annotation_files(folder)
    if path.is_file():
        files = [path, *(other for other in files if other != path and _family(other) == _family(path))]
    dataset = Dataset(path, names or names_in(folder, folder / "model_data"))
    for file in files:
        finder = Finder.near(file, images)
        for line, text in read_lines(file, comment=r"^\s*#"):
            place, match = f"{file}:{line}", LINE.fullmatch(text)
            if not match:
                raise YoloError(f"{place}: expected `image.jpg x1,y1,x2,y2,class ...`, found {text[:60]!r}; correct it")
            labels = [_label(box, dataset, place) for box in re.sub(r"\s*,\s*", ",", match[2] or "").split()]
            dataset.add(split_named(file.stem) or "train", finder.image(match[1], place), labels, place)
    return dataset


def annotation_files(folder: Path) -> list[Path]:
    named = (path for path in entries(folder, ".txt") if split_named(path.stem) or "annotation" in path.stem.lower())
    return [path for path in named if any(re.search(r"\d,\s*\d", text) for _, text in read_lines(path, comment="#"))]


def _family(path: Path) -> str:
    return re.sub("train|valid|val|test", "*", path.stem.lower())


def _label(text: str, dataset: Dataset, place: str) -> Label:
    *corners, class_id = text.split(",")
    if len(corners) != 4:
        raise YoloError(f"{place}: {text[:40]!r} is not x1,y1,x2,y2,class; correct it")
    return Label(dataset.class_id(class_id, place), [number(corner, place) for corner in corners])
