"""Label files with one `class cx cy w h` line per object, as Darknet and later YOLOs keep them."""

import itertools
import os
import re
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import read_lines
from yolov3.data.classes import classes_by_folder
from yolov3.data.finder import Finder
from yolov3.data.listing import Entry, Label, Listing, Notes, class_id, number
from yolov3.data.nearest import Clues, folder_at
from yolov3.data.tree import head

LABEL_LINE = re.compile(r"^[ \t]*\d[\d.]*([ \t,;]+[-+.\d][-+.\deE]*){4}", re.MULTILINE)
BOX_WORDS = re.compile(r"(?i)xmin|x_min|bbox|\"points\"|\"coordinates\"|xtl=|shape_attributes")
IMAGE_STEM = re.compile(r"(?i)(?<=[\"'>,/\\\n])([^\"'<>,/\\\n]+)\.(?:jpe?g|png|bmp|tiff?|webp)")
MOST_FRACTION = 2  # a box may overhang its image, but a larger side than this is in pixels


class Member(NamedTuple):
    split: str
    image: Path
    place: str  # where it was listed


def is_label_file(file: Path) -> bool:
    return LABEL_LINE.search(head(file)) is not None


def read_members(finder: Finder, members: Sequence[Member], names: Sequence[str], format_name: str) -> Listing:
    """Read these images' labels. An image with no label file is background, unless it is labelled some other way."""
    images = list(dict.fromkeys(member.image for member in members))
    files = _label_files(finder, images)
    unlabelled = [image for image in images if image not in files]
    unreadable = _labelled_otherwise(finder, unlabelled, files)
    finder.notes.add("image left out, with labels in a format that is not read here", *sorted(unreadable))
    finder.notes.add("image taken as background, with no label file", *(x for x in unlabelled if x not in unreadable))

    folders = {image: file.parent for image, file in files.items()}
    training_first = sorted(members, key=lambda member: member.split != "train")
    labelled = (folders[member.image] for member in training_first if member.image in folders)
    names, ids = classes_by_folder(labelled, finder.root, names)
    labels = {image: _read_labels(file, ids[folders[image]], finder.notes) for image, file in files.items()}
    entries = [
        Entry(split, image, labels.get(image, []), files.get(image, image), place)
        for split, image, place in members
        if image not in unreadable
    ]
    return Listing(format_name, names, entries, in_fractions=True)


def _read_labels(path: Path, ids: Sequence[int], notes: Notes) -> list[Label]:
    labels = []
    for line, text in read_lines(path, comment="#"):
        place = f"{path}:{line}"
        listed_id, *fields = text.split()
        if len(fields) < 4 or len(fields) % 2:
            raise YoloError(f"{place}: found {len(fields) + 1} fields; write `class cx cy w h`, split by spaces")
        values = [number(field, place) for field in fields]
        if len(values) == 4:
            x, y, width, height = values
            left, top, right, bottom = x - width / 2, y - height / 2, x + width / 2, y + height / 2
            largest = max(width, height)
        else:  # Roboflow keeps the outlines that were drawn in a detection project
            left, top, right, bottom = min(values[::2]), min(values[1::2]), max(values[::2]), max(values[1::2])
            largest = max(right, bottom)
            notes.add("polygon replaced by its bounding box", path)
        if largest >= MOST_FRACTION:
            raise YoloError(f"{place}: cx cy w h must be fractions of the image, 0 to 1; divide pixels by its size")
        labels.append((class_id(listed_id, ids, place), left, top, right, bottom, False))
    return labels


def _label_files(finder: Finder, images: Sequence[Path]) -> dict[Path, Path]:
    """Each image's label file: where Darknet looks for it or, for a folder with none there, the nearest of its name."""
    if finder.images_elsewhere:
        return _nearest_label_files(finder, set(images), taken=()) or _usual_label_files(finder, images)
    files = _usual_label_files(finder, images)
    if rest := _in_folders_without_labels(images, files):
        files |= _nearest_label_files(finder, rest, taken=set(files.values()))
    return files


def _usual_label_files(finder: Finder, images: Iterable[Path]) -> dict[Path, Path]:
    files = {}
    for parent, group in itertools.groupby(images, lambda image: image.parent):
        folders = [*_mirrored_folders(finder, parent), parent]
        for image in group:
            candidates = (folder / (image.stem + suffix) for suffix in (".txt", ".TXT") for folder in folders)
            if file := next(filter(os.path.isfile, candidates), None):
                files[image] = file
    return files


def _mirrored_folders(finder: Finder, folder: Path) -> list[Path]:
    """The same path with `labels` in place of its last `images` or `JPEGImages`."""
    parts = folder.parts
    marks = [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]
    if not marks:
        return []
    if finder.whole_folder and folder.is_relative_to(finder.root) and marks[-1] < len(finder.root.parts):
        return []
    return [Path(*parts[: marks[-1]], name, *parts[marks[-1] + 1 :]) for name in ("labels", "Labels")]


def _nearest_label_files(finder: Finder, images: Collection[Path], taken: Collection[Path]) -> dict[Path, Path]:
    spare = [file for file in finder.tree.files(".txt") if file not in taken and finder.is_label_of_an_image(file)]
    claimed = {file: finder.image_of(file) for file in spare if not head(file).strip() or is_label_file(file)}
    return finder.one_label_file_each({file: image for file, image in claimed.items() if image and image in images})


def _in_folders_without_labels(images: Sequence[Path], labelled: Collection[Path]) -> set[Path]:
    unlabelled = [image for image in images if image not in labelled]
    folders = {image.parent for image in labelled} if unlabelled else set()
    return {image for image in unlabelled if image.parent not in folders}


def _labelled_otherwise(finder: Finder, unlabelled: Sequence[Path], labelled: Collection[Path]) -> set[Path]:
    """Those that another tool's file gives boxes, such as LabelMe's or a CSV. As background they would teach harm."""
    if not unlabelled:
        return set()
    stems = {image.stem for image in unlabelled}
    bare = _in_folders_without_labels(unlabelled, labelled)
    found: set[Path | None] = set()
    for file in finder.tree.files(".json", ".xml", ".csv"):
        for_one_image = finder.is_label_of_an_image(file)
        if not (file.stem in stems if for_one_image else bare):
            continue
        text = file.read_text(encoding="utf-8", errors="replace")
        if not BOX_WORDS.search(text):
            continue
        clues = Clues(folder_at(file.parent, finder.root), title=folder_at(Path(file.stem)))
        for stem in [file.stem] if for_one_image else stems.intersection(IMAGE_STEM.findall(text)):
            with suppress(YoloError):  # a tie: there is no telling which image it labels
                image = finder.images.nearest(stem, clues, str(file))
                found.add(image if for_one_image or image in bare else None)
    return {image for image in unlabelled if image in found}
