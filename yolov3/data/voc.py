"""Pascal VOC: one XML file per image, with the splits under ImageSets/Main."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from yolo_runtime.errors import YoloError
from yolo_runtime.images import image_files, visible_files
from yolo_runtime.support.files import read_lines
from yolov3.data.dataset import SPLIT_WORDS, Dataset, Label, number, split_named
from yolov3.data.finder import child, entries, names_in


class _Annotation(NamedTuple):
    filename: str
    size: tuple[float, float]
    objects: list[tuple[str, list[float], bool]]  # name, xyxy, difficult


def read_voc(folder: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    """Classes follow `names`, a classes file in the folder, or else the alphabet."""
    annotations = {path: read_annotation(path) for path in visible_files(folder) if path.suffix.lower() == ".xml"}
    used = {name for annotation in annotations.values() for name, _, _ in annotation.objects}
    dataset = Dataset(folder, names or names_in(folder) or sorted(used))
    class_ids = {name: index for index, name in enumerate(dataset.names)}
    photos = image_files(images or (jpegs if (jpegs := child(folder, "JPEGImages")).is_dir() else folder))
    by_stem = {path.stem: path for path in photos}
    beside = {(path.parent, path.stem): path for path in photos}
    for split, path in _members(folder, list(annotations)):
        filename, size, objects = annotations[path]
        image = beside.get((path.parent, path.stem)) or by_stem.get(path.stem) or by_stem.get(Path(filename).stem)
        if image is None:
            raise YoloError(f"{path}: no image named {path.stem}; if it has moved, pass its folder as --images DIR")
        if unknown := [name for name, _, _ in objects if name not in class_ids]:
            raise YoloError(f"{path}: the class {unknown[0]!r} is not among the names; add it or correct the label")
        labels = [Label(class_ids[name], box, difficult) for name, box, difficult in objects]
        dataset.add(split, image, labels, str(path), stated_size=size)
    return dataset


def read_annotation(path: Path) -> _Annotation:
    try:
        root = ElementTree.parse(path).getroot()
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise YoloError(f"{path}: not valid XML ({error}); correct it, and save it as UTF-8") from error
    objects = []
    for count, item in enumerate(root.iterfind("object"), 1):
        place, name = f"{path}: object {count}", item.findtext("name", "").strip()
        if not name:
            raise YoloError(f"{place}: it has no <name>; add one")
        box = [
            number(item.findtext(f"bndbox/{key}", ""), f"{place}, {key}") for key in ("xmin", "ymin", "xmax", "ymax")
        ]
        objects.append((name, box, item.findtext("difficult", "").strip().lower() in ("1", "true")))
    width, height = (number(root.findtext(f"size/{key}") or 0, f"{path}: {key}") for key in ("width", "height"))
    return _Annotation(root.findtext("filename", "").strip(), (width, height), objects)


def _members(folder: Path, files: Sequence[Path]) -> list[tuple[str, Path]]:
    """Each split's files: from ImageSets/Main, or else by the folders that they lie in."""
    listings = [
        path for path in entries(child(folder, "ImageSets", "Main"), ".txt") if path.stem.lower() in SPLIT_WORDS
    ]
    if not listings:
        return [(split_named(*path.relative_to(folder).parts[:-1]) or "train", path) for path in files]
    by_stem, members = {path.stem: path for path in files}, []
    for listing in listings:
        for line, text in read_lines(listing):
            if (path := by_stem.get(text) or by_stem.get(Path(text).stem)) is None:
                raise YoloError(f"{listing}:{line}: there is no {text[:80]}.xml; add it or remove the line")
            members.append((SPLIT_WORDS[listing.stem.lower()], path))
    return members
