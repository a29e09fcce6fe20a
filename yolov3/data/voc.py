"""Pascal VOC: one XML file per image, with the splits under ImageSets/Main."""

import re
import unicodedata
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import read_lines
from yolov3.data.classes import classes_by_folder, match_names
from yolov3.data.finder import Finder, portable
from yolov3.data.listing import Entry, Label, Listing, number
from yolov3.data.nearest import Clues, Index, folder_at
from yolov3.data.splits import SPLIT_WORDS, path_splits
from yolov3.data.tree import head

ROOT_TAG = re.compile(r"<annotation[\s>/]")
CORNERS = ("xmin", "ymin", "xmax", "ymax")


class Annotation(NamedTuple):
    filename: str
    size: tuple[float, float]
    objects: list[tuple[str, list[float], bool]]  # name, xyxy, difficult


def voc_files(finder: Finder) -> list[Path]:
    """The VOC files under the folder. One with an image's name is included unread, to be refused if it is damaged."""
    files = finder.tree.files(".xml")
    if not any(map(_is_voc, files)):
        return []
    return [file for file in files if finder.is_label_of_an_image(file) or _is_voc(file)]


def read_voc(finder: Finder, files: Sequence[Path], names: Sequence[str]) -> Listing:
    """Classes follow `names`, a names file, or else the alphabet."""
    annotations = {file: annotation for file in files if (annotation := _read_annotation(file))}
    members, backgrounds = _members(finder, annotations)
    images = {}
    for _, file in members:
        image = finder.image_of(file, annotations[file].filename)
        if image is None:
            raise finder.missing(annotations[file].filename or file.stem, str(file))
        images[file] = image
    chosen = finder.one_label_file_each(images)

    used = sorted({name for annotation in annotations.values() for name, _, _ in annotation.objects})
    names = names or classes_by_folder((file.parent for file in images), finder.root, ())[0] or used
    class_ids = dict(zip(used, match_names(used, names), strict=True))
    entries = [
        Entry(split, images[file], _labels(annotations[file], class_ids, file), file, str(file), annotations[file].size)
        for split, file in members
        if chosen[images[file]] == file
    ]
    return Listing("Pascal VOC", names, entries + backgrounds)


def _is_voc(file: Path) -> bool:
    return ROOT_TAG.search(head(file)) is not None


def _read_annotation(path: Path) -> Annotation | None:
    try:
        root = ElementTree.fromstring(path.read_bytes().strip())
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise YoloError(f"{path}: not valid XML ({error}); correct it, and save it as UTF-8") from error
    if root.tag != "annotation":
        return None
    objects = []
    for count, item in enumerate(root.findall("object"), 1):
        place = f"{path}: object {count}"
        name = unicodedata.normalize("NFC", item.findtext("name", "").strip())
        bounds = item.find("bndbox")
        if not name or bounds is None:
            raise YoloError(f"{place}: it needs a <name> and a <bndbox>; add what it lacks")
        box = [number(bounds.findtext(key, ""), f"{place}, {key}") for key in CORNERS]
        objects.append((name, box, item.findtext("difficult", "").strip().lower() in ("1", "true")))
    size = root.find("size")
    sides = ("" if size is None else size.findtext(key, "").strip() for key in ("width", "height"))
    width, height = (number(side or 0, f"{path}: size") for side in sides)
    return Annotation(root.findtext("filename", "").strip(), (width, height), objects)


def _labels(annotation: Annotation, class_ids: Mapping[str, int], file: Path) -> list[Label]:
    labels = []
    for name, (left, top, right, bottom), difficult in annotation.objects:
        if class_ids[name] < 0:
            raise YoloError(f"{file}: the class {name!r} is not among the names; add it or correct the label")
        labels.append((class_ids[name], left, top, right, bottom, difficult))
    return labels


def _members(finder: Finder, files: Collection[Path]) -> tuple[list[tuple[str, Path]], list[Entry]]:
    """Each split's XML files, from ImageSets/Main or else from their folders; and the listed images that have none."""
    listings = _split_listings(finder)
    if not listings:
        splits = path_splits({file.parent for file in files}, finder.root)
        return [(splits[file.parent] or "train", file) for file in files], []
    index = Index(files, finder.root)
    members = []
    backgrounds = []
    for listing in listings:
        split = SPLIT_WORDS[listing.stem.lower()]
        for line, text in read_lines(listing):
            place = f"{listing}:{line}"
            listed = Path(portable(text))
            clues = Clues(folder_at(listing.parent, finder.root), folder_at(listed.parent), folder_at(Path(split)))
            if file := index.nearest(listed.name, clues, place) or index.nearest(listed.stem, clues, place):
                members.append((split, file))
            elif image := finder.images.nearest(listed.name, clues, place):  # CVAT may write no XML for an empty one
                backgrounds.append(Entry(split, image, [], listing, place))
            else:
                raise YoloError(f"{place}: there is no {text[:80]}.xml; add it or remove the line")
    finder.notes.add("image taken as background, with no label file", *dict.fromkeys(one.image for one in backgrounds))
    return members, backgrounds


def _split_listings(finder: Finder) -> list[Path]:
    listings = [
        file
        for file in finder.tree.files(".txt")
        if file.stem.lower() in SPLIT_WORDS and [part.lower() for part in file.parts[-3:-1]] == ["imagesets", "main"]
    ]
    roots = list(dict.fromkeys(listing.parents[2] for listing in listings))
    if len(roots) > 1:
        raise YoloError(f"{finder.root}: it holds both {roots[0]} and {roots[1]}; pass the one you mean")
    return listings
