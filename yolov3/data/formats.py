"""Recognising a dataset's format from its path."""

import logging
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

from yolo_runtime.errors import YoloError
from yolo_runtime.images import SUFFIXES, visible_files
from yolo_runtime.support.files import StrPath
from yolov3.data import coco, darknet, keras, voc
from yolov3.data.dataset import Dataset
from yolov3.data.finder import child, entries
from yolov3.data.holdout import HeldOut
from yolov3.loading.names import read_names

log = logging.getLogger("yolo")
Reader = Callable[[Path, Path | None, Sequence[str]], Dataset]
BY_SUFFIX: dict[str, Reader] = {
    ".data": darknet.read_data_file,
    ".yaml": darknet.read_yaml,
    ".yml": darknet.read_yaml,
    ".json": coco.read_coco,
    ".txt": keras.read_annotations,
}


def load_dataset(
    path: StrPath, *, images: StrPath | None = None, names: StrPath | None = None, held_out: HeldOut = "hash"
) -> Dataset:
    """Index and check a Darknet, keras-yolo3, Pascal VOC, COCO or YOLO dataset.

    `images` is the folder to find images in when their listed paths are another computer's.
    """
    path = Path(path)
    for given in (path, Path(images or path)):
        if not given.exists():
            raise YoloError(f"{given}: no such file or folder; check the path")
    if (recognised := recognise(path)) is None:
        raise YoloError(
            f"{path}: no labels found; pass a .data file, a data.yaml, a COCO .json, a keras-yolo3 annotation .txt, "
            "or a folder with one of those, Pascal VOC XML or YOLO label files"
        )
    reader, entry = recognised
    dataset = reader(entry, Path(images) if images else None, read_names(Path(names)) if names else ())
    dataset.held_out = held_out
    if not dataset.splits or not any(len(sample.boxes) for sample in dataset.split("all")):
        raise YoloError(f"{entry}: no image has a box; check that the label files lie beside the images or in labels/")
    if "train" not in dataset.splits and "trainval" in dataset.splits:
        validation = {sample.path for sample in dataset.splits.get("val", ())}
        dataset.splits["train"] = [sample for sample in dataset.splits["trainval"] if sample.path not in validation]
    if dataset.dropped:
        count, first = sum(dataset.dropped.values()), next(iter(dataset.dropped))
        log.warning("%s: dropped %d boxes with no area, the first in %s", entry, count, first.name)
    if dataset.unlabelled:
        log.warning("%s: %d images have no label file, and count as background", entry, dataset.unlabelled)
    return dataset


def recognise(path: Path) -> tuple[Reader, Path] | None:
    """The reader for a path and the file or folder to give it, or None where there are no labels."""
    if path.is_file():
        return (BY_SUFFIX[path.suffix.lower()], path) if path.suffix.lower() in BY_SUFFIX else None
    found = entries(path, ".data") or entries(path / "data", ".data") or entries(path, ".yaml") + entries(path, ".yml")
    if len(found := [file for file in found if file.stem.lower() in ("data", "dataset")] or found) > 1:
        raise YoloError(f"{path}: it holds both {found[0].name} and {found[1].name}; pass the one you mean")
    if found:
        return recognise(found[0])
    stems: defaultdict[str, set[str]] = defaultdict(set)
    for file in visible_files(path):
        stems["image" if file.suffix.lower() in SUFFIXES else file.suffix.lower()].add(file.stem)
    if stems[".xml"] & stems["image"] or (stems[".xml"] and child(path, "Annotations").is_dir()):
        roots = [sets.parent for sets in (*path.glob("*/ImageSets"), *path.glob("*/*/ImageSets"))]
        if len(roots) > 1:
            raise YoloError(f"{path}: it holds both {roots[0].name} and {roots[1].name}; pass the one you mean")
        return voc.read_voc, roots[0] if roots else path
    if coco.json_files(path):
        return coco.read_coco, path
    if keras.annotation_files(path):
        return keras.read_annotations, path
    return (darknet.read_folder, path) if stems[".txt"] & stems["image"] else None
