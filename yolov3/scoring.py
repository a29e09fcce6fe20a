"""COCO's average precision of detections against labelled images."""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.coco import canonical
from yolo_runtime.detections import Detections
from yolo_runtime.errors import YoloError
from yolov3.data.dataset import Dataset, Sample
from yolov3.loading.names import numbered_names

log = logging.getLogger("yolo")
EVAL_CONF = 0.005
RECALLS = np.linspace(0, 1, 101)


@dataclass(frozen=True)
class ClassScore:
    name: str
    boxes: int
    ap: float
    ap50: float
    ap75: float
    precision: NDArray[np.float64]  # at IoU 0.5, for each of RECALLS


@dataclass(frozen=True)
class Scores:
    """Fractions of 1. Classes with no labelled box are left out, as in COCO."""

    images: int
    ap: float
    ap50: float
    ap75: float
    best_f1: float  # the mean over classes at IoU 0.5
    best_conf: float  # the threshold that gives it
    classes: list[ClassScore]


def score(
    samples: Sequence[Sample], found: Iterable[Detections], names: Sequence[str], class_map: Sequence[int] | None = None
) -> Scores:
    """`names` are the dataset's. `class_map` gives its class id for each of the model's, or -1."""
    from faster_coco_eval import COCO, COCOeval_faster

    truths: list[dict[str, Any]] = []
    results: list[dict[str, Any]] = []
    for image_id, (sample, detections) in enumerate(zip(samples, found, strict=True)):
        truths += _annotations(image_id, sample.boxes, sample.class_ids, "iscrowd", sample.ignored.astype(int))
        class_ids = detections.class_ids if class_map is None else np.array(class_map)[detections.class_ids]
        results += _annotations(image_id, detections.boxes, class_ids, "score", detections.scores)
    counts = np.bincount([truth["category_id"] for truth in truths if not truth["iscrowd"]], minlength=len(names))
    if not counts.any():
        raise YoloError(
            f"{samples[0].path.parent}: no image of this split has a box, so it cannot be scored; label some"
        )
    shared = {"images": [{"id": n} for n in range(len(samples))], "categories": [{"id": n} for n in range(len(names))]}
    both = (
        COCO(shared | {"annotations": [{"id": n, "iscrowd": 0} | item for n, item in enumerate(items, 1)]})
        for items in (truths, results)
    )
    evaluation = COCOeval_faster(*both, "bbox", print_function=lambda *_: None)
    evaluation.params.areaRng, evaluation.params.areaRngLbl, evaluation.params.maxDets = [[0, 1e18]], ["all"], [100]
    evaluation.evaluate()
    evaluation.accumulate()
    present = np.flatnonzero(counts)
    precision = evaluation.eval["precision"][:, :, present, 0, 0]  # (IoU 0.5 to 0.95, recall, class)
    classes = [
        ClassScore(names[index], int(counts[index]), *_averages(precision[..., n]), precision[0, :, n])
        for n, index in enumerate(present.tolist())
    ]
    best = _best_f1(precision[0], evaluation.eval["scores"][0, :, :, 0, 0][:, present])
    return Scores(len(samples), *_averages(precision), *best, classes)


def match_classes(model_names: Sequence[str], dataset: Dataset) -> tuple[Sequence[str], list[int]]:
    """The dataset's names, and its class id for each of the model's: by name, or by id where either has none."""
    unnamed = [tuple(names) == numbered_names(len(names)) for names in (model_names, dataset.names)]
    if any(unnamed):
        if dataset.classes > len(model_names) or 0 < len(dataset.names) < len(model_names):
            raise YoloError(
                f"{dataset.origin}: it has {dataset.classes} classes and the model {len(model_names)}, with no names "
                "to match them by; give both names (--names)"
            )
        log.info("classes: matched by id, as the model or the dataset has no names")
        return model_names if unnamed[1] else dataset.names, list(range(len(model_names)))
    known = {canonical(name): index for index, name in enumerate(dataset.names)}
    class_map = [known.get(canonical(name), -1) for name in model_names]
    if max(class_map) < 0:
        raise YoloError(
            f"{dataset.origin}: none of its classes ({', '.join(dataset.names[:5])}) is one of the model's "
            f"({', '.join(model_names[:5])}); check the model and the names"
        )
    return dataset.names, class_map


def _annotations(
    image_id: int, boxes: NDArray[Any], class_ids: NDArray[Any], key: str, values: NDArray[Any]
) -> list[dict[str, Any]]:
    rows = zip(boxes.tolist(), class_ids.tolist(), values.tolist(), strict=True)
    return [
        {"image_id": image_id, "category_id": n, "bbox": [x, y, u - x, v - y], "area": (u - x) * (v - y), key: value}
        for (x, y, u, v), n, value in rows
        if n >= 0
    ]


def _averages(precision: NDArray[np.float64]) -> tuple[float, float, float]:
    return float(precision.mean()), float(precision[0].mean()), float(precision[5].mean())


def _best_f1(precision: NDArray[np.float64], scores: NDArray[np.float64]) -> tuple[float, float]:
    """Both are (recall, class): the precision at each recall, and the score at which that recall is reached."""
    f1 = 2 * precision * RECALLS[:, None] / (precision + RECALLS[:, None] + 1e-12)
    thresholds = np.arange(1, 100) / 100
    reached = np.maximum((scores > thresholds[:, None, None]).sum(1) - 1, 0)  # (threshold, class)
    mean = np.take_along_axis(f1, reached, 0).mean(1)
    best = np.flatnonzero(mean >= mean.max() - 1e-9)
    return float(mean.max()), float(thresholds[best[len(best) // 2]])
