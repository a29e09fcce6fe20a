"""Datasets with one `class cx cy w h` file per image: Darknet's .data, YOLO's data.yaml, and bare folders."""

import itertools
import logging
from collections.abc import Iterable, Sequence
from pathlib import Path

import yaml

from yolo_runtime.errors import YoloError
from yolo_runtime.images import image_files
from yolo_runtime.support.files import read_lines, require_file
from yolov3.data.dataset import Dataset, Label, number, split_named
from yolov3.data.finder import Finder, names_in
from yolov3.loading.names import MAX_BYTES, numbered_names, read_names

log = logging.getLogger("yolo")


def read_data_file(path: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    options: dict[str, tuple[str, str]] = {}
    for line, text in read_lines(path, comment=r"(^|\s)[#;]", limit=MAX_BYTES):
        key, equals, value = text.partition("=")
        if not equals:
            raise YoloError(f"{path}:{line}: {text[:40]!r} is not key = value; correct it or add a #")
        options.setdefault(key.strip().lower(), (value.strip(), f"{path}:{line}"))
    finder = Finder.near(path, images)

    def located(key: str) -> Path | None:
        listed = options[key][0]
        beside = path.parent / listed.replace("\\", "/").rpartition("/")[2]
        return finder.existing(listed) or (beside if beside.is_file() else None) if listed else None

    if not names and "names" in options:
        if (names_path := located("names")) is None:
            raise YoloError(f"{options['names'][1]}: no file at {options['names'][0]}; correct it, or pass --names")
        names = read_names(names_path)
    if "classes" in options:
        classes = Dataset(path, ()).class_id(*options["classes"])
        if names and classes != len(names):
            raise YoloError(
                f"{options['classes'][1]}: classes={classes}, but there are {len(names)} names; correct either"
            )
        names = names or numbered_names(classes)
    dataset = Dataset(path, names)
    for key in options:
        if split := split_named(key):
            if listing := located(key):
                _add_listing(dataset, split, listing, finder)
            elif split == "train":
                raise YoloError(f"{options[key][1]}: no file at {options[key][0]}; correct the path")
            else:
                log.warning("%s: no file at %s, so there is no %s list", options[key][1], options[key][0], split)
    return dataset


def read_yaml(path: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    require_file(path, MAX_BYTES)
    try:
        # BaseLoader builds only strings, lists and dicts, so a class called `no` stays a word.
        options = yaml.load(path.read_text(encoding="utf-8-sig", errors="replace"), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise YoloError(f"{path}: not valid UTF-8 YAML ({' '.join(str(error).split())[:200]}); correct it") from error
    if not isinstance(options, dict):
        raise YoloError(f"{path}: expected the keys train, val and names; correct it")
    options = {key.lower(): value for key, value in options.items()}
    dataset = Dataset(path, names or _yaml_names(path, options.get("names")))
    finder = Finder.near(path, images)
    if root := finder.existing(str(options.get("path") or ".")):
        finder.folders.insert(0, root)
    for key in ("train", "val", "valid", "test"):
        value = options.get(key) or []
        for listed in value if isinstance(value, list) else [] if value in ("null", "~") else [value]:
            # Roboflow writes ../train/images for a folder that lies beside the file.
            found = finder.existing(str(listed).removeprefix("../")) or finder.existing(str(listed))
            if found:
                _add_listing(dataset, split_named(key) or key, found, Finder([found.parent, *finder.folders], images))
            elif key == "train":
                raise YoloError(f"{path}: nothing at {key}: {str(listed)[:200]}; correct the path")
            else:
                log.warning("%s: nothing at %s, so it is left out of %s", path, listed, key)
    return dataset


def read_folder(folder: Path, images: Path | None, names: Sequence[str]) -> Dataset:
    """Images with their label files, split by any train, val and test folders on the way to them."""
    dataset = Dataset(folder, names or names_in(folder, folder / "labels"))
    for parent, found in itertools.groupby(image_files(folder), lambda image: image.parent):
        split = split_named(*parent.relative_to(folder).parts) or "train"
        _add_images(dataset, split, ((image, str(folder)) for image in found))
    return dataset


def read_labels(path: Path, dataset: Dataset) -> list[Label]:
    """Boxes as xyxy fractions of the image."""
    labels = []
    for line, text in read_lines(path, comment="#"):
        place, fields = f"{path}:{line}", text.split()
        if len(fields) != 5:
            raise YoloError(f"{place}: found {len(fields)} fields; write `class cx cy w h`, split by spaces")
        x, y, width, height = (number(field, place) for field in fields[1:])
        if not (-0.5 <= min(x, y) <= max(x, y) <= 1.5 and max(width, height) <= 2):
            raise YoloError(f"{place}: cx cy w h must be fractions of the image, 0 to 1; divide pixels by its size")
        box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
        labels.append(Label(dataset.class_id(fields[0], place), box))
    return labels


def _yaml_names(path: Path, listed: object) -> tuple[str, ...]:
    if isinstance(listed, dict):
        listed = [listed.get(str(index)) for index in range(len(listed))]
    if not isinstance(listed, list) or not all(isinstance(name, str) and "\ufffd" not in name for name in listed):
        raise YoloError(f"{path}: names must be a UTF-8 list, or map 0, 1, 2... to names; correct it, or pass --names")
    return tuple(listed)


def _add_listing(dataset: Dataset, split: str, listing: Path, finder: Finder) -> None:
    if listing.is_dir():
        _add_images(dataset, split, ((image, str(listing)) for image in image_files(listing)))
    else:
        listed = ((text, f"{listing}:{line}") for line, text in read_lines(listing, comment=r"^\s*#"))
        _add_images(dataset, split, ((finder.image(text, place), place) for text, place in listed))


def _add_images(dataset: Dataset, split: str, images: Iterable[tuple[Path, str]]) -> None:
    for image, place in images:
        path = _label_file(image)
        dataset.unlabelled += path is None
        dataset.add(split, image, read_labels(path, dataset) if path else [], place, relative=True)


def _label_file(image: Path) -> Path | None:
    """Where the last `images` or `JPEGImages` folder is `labels` instead, or else beside the image."""
    parts, folders = image.parts[:-1], [image.parent]
    if marks := [index for index, part in enumerate(parts) if part.lower() in ("images", "jpegimages")]:
        folders[:0] = [Path(*parts[: marks[-1]], name, *parts[marks[-1] + 1 :]) for name in ("labels", "Labels")]
    candidates = (folder / (image.stem + suffix) for suffix in (".txt", ".TXT") for folder in folders)
    return next((path for path in candidates if path.is_file()), None)
