"""COCO JSON: one file per split."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yolo_runtime.coco import canonical
from yolo_runtime.errors import YoloError
from yolov3.data.dataset import Dataset, Label, number, split_named
from yolov3.data.finder import Finder, child, entries, subfolders


def read_coco(path: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    """Read one file, or a folder's. Classes follow `names`, or else the order of the category ids."""
    dataset = Dataset(path, list(names), files=json_files(path) if path.is_dir() else [path])
    for file in dataset.files:
        try:
            document = json.loads(file.read_bytes())
        except (ValueError, RecursionError) as error:
            raise YoloError(f"{file}: not valid JSON ({error}); correct it") from error
        split = split_named(file.stem, *([file.parent.name] if file.parent != path else [])) or "train"
        try:
            _add(dataset, split, document, file, Finder(_image_folders(file, split), images), fixed_names=bool(names))
        except (KeyError, TypeError, AttributeError) as error:
            message = f"{file}: not COCO detection JSON ({error!r}); it needs images, annotations and categories"
            raise YoloError(message) from error
    return dataset


def json_files(folder: Path) -> list[Path]:
    """The annotation files in a folder, in its `annotations`, or in its split folders."""
    below = [path for path in subfolders(folder) if split_named(path.name)]
    files = [file for place in (folder, child(folder, "annotations"), *below) for file in entries(place, ".json")]
    files = [file for file in files if not file.name.startswith(("captions_", "person_keypoints_"))]
    named = [file for file in files if split_named(file.stem) or file.parent in below]
    return named or [file for file in files if b'"categories"' in file.read_bytes()]


def _image_folders(file: Path, split: str) -> list[Path]:
    """Where such a file's images usually lie: val2017/, images/val/, images/, or beside it."""
    roots = [root / inner for root in file.absolute().parents[:2] for inner in ("images", "")]
    named = [path for root in roots for path in subfolders(root) if split_named(path.name) == split]
    named.sort(key=lambda path: path.name not in file.stem)
    return [*(folder / inner for folder in named for inner in ("", "images")), *roots, file.parent / "data"]


def _add(dataset: Dataset, split: str, document: Any, file: Path, finder: Finder, *, fixed_names: bool) -> None:
    class_ids: dict[str, int] = {}
    known = {canonical(name): index for index, name in enumerate(dataset.names)}
    for category in sorted(document["categories"], key=lambda category: number(category["id"], f"{file}: category id")):
        name = str(category["name"])
        if canonical(name) not in known and not fixed_names:
            known[canonical(name)] = len(dataset.names)
            dataset.names = [*dataset.names, name]
        if canonical(name) in known:
            class_ids[str(category["id"])] = known[canonical(name)]
    labels: dict[str, list[Label]] = {str(image["id"]): [] for image in document["images"]}
    for index, item in enumerate(document["annotations"]):
        place = f"{file}: annotation {item.get('id', index)}"
        if str(item["category_id"]) not in class_ids:
            raise YoloError(
                f"{place}: category {item['category_id']} is not among the classes; add it or correct the id"
            )
        if str(item["image_id"]) not in labels or len(item["bbox"]) != 4:
            raise YoloError(f"{place}: it needs a listed image_id and a bbox of [x, y, width, height]; correct it")
        x, y, width, height = (number(value, place) for value in item["bbox"])
        label = Label(
            class_ids[str(item["category_id"])],
            (x, y, x + width, y + height),
            str(item.get("iscrowd")).lower() in ("1", "true"),
        )
        labels[str(item["image_id"])].append(label)
    for image in document["images"]:
        place = f"{file}: image {image['id']}"
        size = number(image.get("width") or 0, place), number(image.get("height") or 0, place)
        dataset.add(split, finder.image(image["file_name"], place), labels[str(image["id"])], place, stated_size=size)
