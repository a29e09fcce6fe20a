"""Recognising a dataset's format by the content of its files, and reading it."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

from yolo_runtime.choices import check_choice
from yolo_runtime.errors import YoloError
from yolo_runtime.images import SUFFIXES
from yolo_runtime.support.files import StrPath
from yolov3.data import coco, darknet, keras, voc
from yolov3.data.dataset import Dataset, Sample
from yolov3.data.finder import MOVED, Finder
from yolov3.data.holdout import HeldOut
from yolov3.data.listing import Listing
from yolov3.data.samples import index_samples
from yolov3.data.splits import family, file_splits
from yolov3.data.tree import IMAGE, head
from yolov3.data.yolo_labels import is_label_file
from yolov3.loading.names import read_names

LISTED_IMAGE = re.compile(rf"(?im)^[^#\n].*({'|'.join(map(re.escape, sorted(SUFFIXES)))})\"?([ \t]+[-+\d].*)?\s*$")
DESCRIPTIONS = (".data", ".yaml", ".yml")


class Labels(NamedTuple):
    """Label files of one format that were found in a folder."""

    read: Callable[[Sequence[str]], Listing]  # given the class names, if any
    files: Collection[Path] = ()  # all of that format, to report those that are not read
    images: int = 0  # about how many they label


def load_dataset(
    path: StrPath, *, images: StrPath | None = None, names: StrPath | None = None, held_out: HeldOut = "hash"
) -> Dataset:
    """Index and check a Darknet, keras-yolo3, Pascal VOC, COCO or YOLO dataset. Its `summary()` says what was read.

    `images` is the folder to find the images in, if they lie elsewhere. `held_out` is the rule that chooses validation
    images where the dataset names none.
    """
    check_choice("held_out", held_out, HeldOut)
    path = Path(path)
    for given in (path, Path(images or path)):
        if not given.exists():
            raise YoloError(f"{given}: no such file or folder; check the path")
    finder = Finder(path, Path(images) if images else None)
    labels = _find_labels(finder)
    if labels is None:
        raise YoloError(
            f"{path}: no labels found in a format that is read here; pass a .data file, a data.yaml, a COCO .json, a "
            "Darknet or keras-yolo3 list, or a folder with one of those, Pascal VOC XML or YOLO label files"
        )
    listing = labels.read(read_names(Path(names)) if names else ())
    files = list(dict.fromkeys(entry.source for entry in listing.entries))
    _note_the_rest(finder, listing, set(labels.files).difference(files))
    splits = _with_train(index_samples(listing, finder.notes))
    dataset = Dataset(path, listing.format, listing.names, splits, files, finder.notes, held_out)
    if not any(len(sample.boxes) for samples in splits.values() for sample in samples):
        causes = "".join(f"; {remark}" for remark in dataset.remarks())
        way = f"check that each label file has its image's name, and {MOVED}" if listing.in_fractions else "label some"
        raise YoloError(f"{path}: no image has a box{causes}; {way}")
    return dataset


def recognise(path: Path) -> bool:
    """Whether a file or folder holds labels."""
    return _find_labels(Finder(path, None)) is not None


def _find_labels(finder: Finder) -> Labels | None:
    if not finder.whole_folder:
        return _in_file(finder, finder.passed)
    texts = finder.tree.files(".txt")
    twins = [file for file in texts if finder.is_label_of_an_image(file)]
    if description := _description(finder, twins):
        return _in_file(finder, description)
    others = [file for file in texts if not finder.is_label_of_an_image(file)]
    lists = list(filter(_is_image_list, others))
    found = [_voc(finder), _coco(finder), _keras(finder, lists), _yolo(finder, twins, others, lists)]
    # Converted copies often lie side by side, so the order decides; but a few stray files never outvote the rest.
    most = max(labels.images for labels in found)
    return next(labels for labels in found if 2 * labels.images >= most) if most else None


def _in_file(finder: Finder, file: Path) -> Labels | None:
    suffix = file.suffix.lower()
    if suffix in DESCRIPTIONS:
        return Labels(partial(darknet.read_data_file if suffix == ".data" else darknet.read_yaml, finder, file))
    if suffix == ".json":
        return Labels(partial(coco.read_coco, finder, file_splits([file], finder.root)))
    if suffix != ".txt":
        return None
    kin = [other for other in sorted(file.parent.glob("*.[tT][xX][tT]")) if family(other.stem) == family(file.stem)]
    lists = file_splits([file, *(other for other in kin if other != file and _is_image_list(other))], file.parent)
    return Labels(partial(keras.read_keras if keras.has_boxes(file) else darknet.read_lists, finder, lists))


def _description(finder: Finder, label_files: Sequence[Path]) -> Path | None:
    """The .data or data.yaml at the top of the folder, or in a folder further down that holds the labels."""
    found = list(filter(darknet.describes_a_dataset, finder.tree.files(*DESCRIPTIONS)))
    chosen = [file for file in found if file.parent in (finder.root, finder.root / "data")]
    if chosen:
        chosen = [file for file in chosen if file.suffix.lower() == ".data"] or chosen
    elif found:
        folders = {file.parent for file in label_files}
        chosen = [file for file in found if any(folder.is_relative_to(file.parent) for folder in folders)]
        apart = [folder for folder in sorted(folders) if not any(folder.is_relative_to(file.parent) for file in chosen)]
        if chosen and apart:
            raise YoloError(f"{finder.root}: it holds both {chosen[0]} and {apart[0]}; pass the one you mean")
    chosen = list(filter(darknet.has_usual_name, chosen)) or chosen
    if len(chosen) > 1:
        raise YoloError(f"{finder.root}: it holds both {chosen[0]} and {chosen[1]}; pass the one you mean")
    return chosen[0] if chosen else None


def _voc(finder: Finder) -> Labels:
    files = voc.voc_files(finder)
    return Labels(partial(voc.read_voc, finder, files), files, len(files))


def _coco(finder: Finder) -> Labels:
    counts = coco.coco_files(finder)
    files = finder.principal(counts)
    return Labels(partial(coco.read_coco, finder, files), counts, sum(counts[file] for file in files))


def _keras(finder: Finder, lists: Sequence[Path]) -> Labels:
    annotated = list(filter(keras.has_boxes, lists))
    files = finder.principal(annotated)
    lines = sum(len(file.read_bytes().splitlines()) for file in files)
    return Labels(partial(keras.read_keras, finder, files), annotated, lines)


def _yolo(finder: Finder, twins: Sequence[Path], others: Sequence[Path], lists: Sequence[Path]) -> Labels:
    """`twins` are the text files with an image's name, which may yet be captions."""
    orphans = [file for file in others if is_label_file(file) and "," not in head(file)]  # with commas, anchors
    files = [*twins, *orphans] if any(map(is_label_file, twins)) else []
    images = len(twins) if files else bool(orphans and not finder.image_tree.files(IMAGE))
    named = {file: split for file, split in finder.principal(lists).items() if split and not keras.has_boxes(file)}
    if "train" in named.values():
        return Labels(partial(darknet.read_lists, finder, named), files, images)
    return Labels(partial(darknet.read_folder, finder, files), [*files, *named], images)


def _is_image_list(file: Path) -> bool:
    return LISTED_IMAGE.search(head(file)) is not None


def _note_the_rest(finder: Finder, listing: Listing, unread: Collection[Path]) -> None:
    """Nothing in the folder goes unused, and nothing outside it is used, without a word."""
    if not finder.whole_folder:
        return
    notes = finder.notes
    noted = {path for paths in notes.values() for path in paths}
    used = {entry.image: None for entry in listing.entries}
    inside = finder.tree.files(IMAGE)
    notes.add("file of labels not read", *sorted(file for file in unread if file not in noted))
    if not finder.images_elsewhere:
        unlisted = (image for image in inside if image not in used and image not in noted)
        notes.add(f"image left out, not being in the {listing.format} labels", *unlisted)
        known = set(inside)
        outside = (image for image in used if image not in known and not image.is_relative_to(finder.root))
        notes.add("image read from outside the folder, as listed", *outside)


def _with_train(splits: dict[str, list[Sample]]) -> dict[str, list[Sample]]:
    if "train" not in splits and "trainval" in splits:
        validation = {sample.path for sample in splits.get("val", ())}
        splits["train"] = [sample for sample in splits["trainval"] if sample.path not in validation]
    return {name: splits[name] for name in ("train", "val", "trainval", "test") if splits.get(name)}
