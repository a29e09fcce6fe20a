"""Which images a YOLO dataset holds: by Darknet's .data file or lists, by a data.yaml, or by its folders."""

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import yaml

from yolo_runtime.errors import YoloError
from yolo_runtime.images import image_files
from yolo_runtime.support.files import read_lines, require_file
from yolov3.data.classes import MAX_CLASSES
from yolov3.data.finder import Finder, normal, portable
from yolov3.data.listing import Listing, class_id
from yolov3.data.splits import SPLIT_WORDS, path_splits
from yolov3.data.tree import IMAGE
from yolov3.data.yolo_labels import Member, read_members
from yolov3.loading.names import MAX_BYTES, numbered_names, read_names

DATA_KEY = re.compile(rb"(?im)^\W*(train|valid)\s*=")
YAML_SPLIT_KEY = re.compile(rb"(?i)\b(train|val|valid|test)[\"']?\s*:")
YAML_NAMES_KEY = re.compile(rb"(?im)(^\W*|[{,]\s*\W?)names[\"']?\s*:")
NO_SUCH_SPLIT = "split left out, with nothing at its path"


def describes_a_dataset(file: Path) -> bool:
    """Whether a .data or YAML file does. `environment.yml` and a trainer's settings do not."""
    content = file.read_bytes().replace(b"\0", b"") if file.stat().st_size <= MAX_BYTES else b""
    if file.suffix.lower() == ".data":
        return DATA_KEY.search(content) is not None
    return bool(YAML_SPLIT_KEY.search(content) and (YAML_NAMES_KEY.search(content) or has_usual_name(file)))


def has_usual_name(file: Path) -> bool:
    return file.stem.lower() in ("data", "dataset")


def read_data_file(finder: Finder, path: Path, names: Sequence[str]) -> Listing:
    options: dict[str, tuple[str, str]] = {}  # the value and its place, by key
    for line, text in read_lines(path, comment=r"(^|\s)[#;]", limit=MAX_BYTES):
        key, equals, value = text.partition("=")
        if not equals:
            raise YoloError(f"{path}:{line}: {text[:40]!r} is not key = value; correct it or add a #")
        if value.strip():
            options.setdefault(key.strip().lower(), (value.strip(), f"{path}:{line}"))

    if not names and "names" in options:
        listed, place = options["names"]
        names_file = finder.existing(listed, path)
        if names_file is None:
            raise YoloError(f"{place}: no file at {listed[:200]}; correct it, or pass --names")
        names = read_names(names_file)
    if "classes" in options:
        listed, place = options["classes"]
        classes = class_id(listed, range(MAX_CLASSES), place)
        if names and classes != len(names):
            raise YoloError(f"{place}: classes={classes}, but there are {len(names)} names; correct either")
        names = names or numbered_names(classes)

    members = []
    for key, (listed, place) in options.items():
        if key not in SPLIT_WORDS:
            continue
        if listing := finder.existing(listed, path):
            members += _members(finder, SPLIT_WORDS[key], listing)
        elif SPLIT_WORDS[key] == "train":
            raise YoloError(f"{place}: no file at {listed[:200]}; correct the path")
        else:
            finder.notes.add(NO_SUCH_SPLIT, Path(listed))
    return read_members(finder, members, names, "Darknet")


def read_yaml(finder: Finder, path: Path, names: Sequence[str]) -> Listing:
    options = _yaml_options(path)
    names = names or _yaml_names(path, options.get("names"))
    anchor = _yaml_root(finder, path, str(options.get("path") or ".")) / path.name
    listings = [(SPLIT_WORDS[key], one) for key in options if key in SPLIT_WORDS for one in _yaml_paths(options[key])]
    # Roboflow writes ../train/images for a folder that lies beside the file.
    if any(listed.startswith("../") and finder.existing(listed[3:], anchor) for _, listed in listings):
        listings = [(split, listed.removeprefix("../")) for split, listed in listings]
    members = []
    for split, listed in listings:
        if listing := finder.existing(listed, anchor):
            members += _members(finder, split, listing)
        elif split == "train":
            raise YoloError(f"{path}: nothing at train: {listed[:200]}; correct the path")
        else:
            finder.notes.add(NO_SUCH_SPLIT, Path(listed))
    return read_members(finder, members, names, "YOLO")


def read_lists(finder: Finder, lists: Mapping[Path, str | None], names: Sequence[str]) -> Listing:
    """Darknet's lists of images, with no .data file."""
    members = [member for file, split in lists.items() for member in _members(finder, split or "train", file)]
    return read_members(finder, members, names, "Darknet")


def read_folder(finder: Finder, label_files: Sequence[Path], names: Sequence[str]) -> Listing:
    """Images with their label files, split by any train, val and test folders on the way to them."""
    if finder.images_elsewhere:  # that folder may hold much else, so only the labelled images count
        located = {image: file.parent for file in label_files if (image := finder.image_of(file))}
    else:
        located = {image: image.parent for image in finder.tree.files(IMAGE)}
    splits = path_splits(set(located.values()), finder.root)
    members = [Member(splits[folder] or "train", image, str(finder.root)) for image, folder in located.items()]
    return read_members(finder, members, names, "YOLO")


def _members(finder: Finder, split: str, listing: Path) -> list[Member]:
    if listing.is_dir():
        return [Member(split, image, str(listing)) for image in image_files(listing)]
    lines = ((text, f"{listing}:{line}") for line, text in read_lines(listing, comment=r"^\s*#"))
    return [Member(split, finder.image(text, listing, place), place) for text, place in lines]


def _yaml_options(path: Path) -> dict[str, Any]:
    require_file(path, MAX_BYTES)
    try:
        # BaseLoader builds only strings, lists and dicts, so a class called `no` stays a word.
        options = yaml.load(path.read_text(encoding="utf-8-sig", errors="replace"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise YoloError(f"{path}: not valid UTF-8 YAML ({' '.join(str(error).split())[:200]}); correct it") from error
    if not isinstance(options, dict):
        raise YoloError(f"{path}: expected the keys train, val and names; correct it")
    if "kpt_shape" in options:
        raise YoloError(f"{path}: its labels are keypoints; export the dataset for object detection")
    return {key.strip().lower(): value for key, value in options.items()}


def _yaml_root(finder: Finder, path: Path, listed: str) -> Path:
    """Where `path:` points. YOLOv5 keeps these files in `data/`, and starts from the folder above."""
    bases = [path.parent] if finder.whole_folder else [path.parent, path.parent.parent]
    roots = (normal(base / portable(listed)) for base in bases)
    return next(filter(os.path.isdir, roots), path.parent)


def _yaml_paths(value: object) -> list[str]:
    return [
        portable(str(one)) for one in (value if isinstance(value, list) else [value]) if one not in ("", "null", "~")
    ]


def _yaml_names(path: Path, listed: object) -> tuple[str, ...]:
    if isinstance(listed, dict):
        listed = [listed.get(str(index)) for index in range(len(listed))]
    if not isinstance(listed, list) or not all(isinstance(name, str) and "\ufffd" not in name for name in listed):
        raise YoloError(f"{path}: names must be a UTF-8 list, or map 0, 1, 2... to names; correct it, or pass --names")
    return tuple(listed)
