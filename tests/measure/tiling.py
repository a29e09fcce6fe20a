"""Tiling's accuracy and cost on 4K mosaics of COCO photos: python tiling.py MODEL LABELS.json IMAGES"""

import json
import sys
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from PIL import Image

from yolo_runtime import Detector
from yolo_runtime.coco import COCO_IDS
from yolo_runtime.tiling import tile_windows

CONF = 0.005
FRAME = (3840, 2160)
CELL = (480, 360)
COLUMNS = 8
PHOTOS = 48  # in one mosaic


def mosaic(images, folder, annotations):
    """The frame, its labels, and each photo with its corner."""
    canvas = Image.new("RGB", FRAME, "grey")
    labels = []
    photos = []
    for place, image in enumerate(images):
        row, column = divmod(place, COLUMNS)
        corner = (column * CELL[0], row * CELL[1])
        scale = min(CELL[0] / image["width"], CELL[1] / image["height"])
        size = (round(image["width"] * scale), round(image["height"] * scale))
        photo = Image.open(folder / image["file_name"]).convert("RGB").resize(size, Image.Resampling.BILINEAR)
        canvas.paste(photo, corner)
        photos.append((photo, corner))
        for label in annotations:
            if label["image_id"] == image["id"]:
                labels.append(label | {"bbox": (np.array(label["bbox"]) * scale + (*corner, 0, 0)).tolist()})
    return np.asarray(canvas), labels, photos


def results(found, corner=(0, 0)):
    rows = []
    for (x1, y1, x2, y2), score, class_id, _ in replace(found, boxes=found.boxes + np.tile(corner, 2)):
        rows.append({"bbox": [x1, y1, x2 - x1, y2 - y1], "score": score, "category_id": COCO_IDS[class_id]})
    return rows


def as_coco(frames):
    rows = [row | {"image_id": image_id} for image_id, frame in enumerate(frames) for row in frame]
    annotations = [{"iscrowd": 0} | row | {"id": number, "area": 1} for number, row in enumerate(rows, 1)]
    images = [{"id": image_id} for image_id in range(len(frames))]
    return COCO({"images": images, "categories": [{"id": n} for n in COCO_IDS], "annotations": annotations})


def ap50(labels, found):
    evaluation = COCOeval_faster(as_coco(labels), as_coco(found), "bbox", print_function=lambda *_: None)
    evaluation.params.maxDets = [100_000]
    evaluation.evaluate()
    evaluation.accumulate()
    precision = evaluation.eval["precision"][0, :, :, 0]
    return 100 * precision[precision >= 0].mean()


def main(model, labels_file, folder):
    detector = Detector(model)
    coco = json.loads(Path(labels_file).read_text())
    windows = tile_windows(FRAME, (detector.info.width, detector.info.height))
    labels = []
    found = {"one by one": [], "whole": [], "tiled": []}
    seconds = {"tiled": 0, "its tiles alone": 0}
    for start in range(0, len(coco["images"]) - PHOTOS + 1, PHOTOS):
        frame, its_labels, photos = mosaic(coco["images"][start : start + PHOTOS], Path(folder), coco["annotations"])
        labels.append(its_labels)
        found["one by one"].append([row for photo, corner in photos for row in results(detector(photo, CONF), corner)])
        found["whole"].append(results(detector(frame, CONF)))
        began = time.perf_counter()
        detector.batch([frame[top:bottom, left:right] for left, top, right, bottom in windows], CONF)
        between = time.perf_counter()
        tiled = detector.tiled(frame, CONF)
        seconds["tiled"] += time.perf_counter() - between
        seconds["its tiles alone"] += between - began
        found["tiled"].append(results(tiled))
    print(f"{len(labels)} mosaics of {len(windows)} tiles")
    for way, rows in found.items():
        print(f"AP50 {way}: {ap50(labels, rows):.1f}")
    for way, total in seconds.items():
        print(f"seconds a frame, {way}: {total / len(labels):.2f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
