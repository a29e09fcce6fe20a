"""What a run records for people to read: metrics.csv, TensorBoard logs, curves and pictures."""

import csv
import io
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image
from torch.utils.tensorboard import SummaryWriter

from yolo_runtime.detections import CONF, Detections
from yolo_runtime.draw import draw
from yolo_runtime.images import read_image
from yolo_runtime.support.files import write_text
from yolov3.data.dataset import Sample
from yolov3.plots import plot_curves, save_sheet
from yolov3.training.batches import Batch

Row = dict[str, float]
PICTURES, PICTURE_SIDE = 12, 480


class Journal:
    def __init__(self, folder: Path, first_step: int) -> None:
        self.folder = folder
        self.board = SummaryWriter(str(folder / "tensorboard"), purge_step=first_step + 1 if first_step else None)

    def add(self, row: Row) -> None:
        for key, value in row.items():
            if key != "step" and math.isfinite(value):
                self.board.add_scalar(key, value, int(row["step"]))

    def save(self, rows: Sequence[Row]) -> None:
        text = io.StringIO()
        table = csv.DictWriter(text, list({key: None for row in rows for key in row}), lineterminator="\n")
        table.writeheader()
        table.writerows({key: f"{value:.8g}" for key, value in row.items() if math.isfinite(value)} for row in rows)
        write_text(self.folder / "metrics.csv", text.getvalue())
        plot_curves(self.folder / "curves.png", rows)
        self.board.flush()

    def show_batches(self, batches: Sequence[Batch], names: Sequence[str]) -> None:
        pictures = []
        for batch in batches:
            for index, image in enumerate(batch.images.numpy()[:PICTURES]):
                truths = batch.truths[batch.truths[:, 0] == index].numpy()
                found = Detections(
                    truths[:, 2:], np.ones(len(truths), np.float32), truths[:, 1].astype(np.int64), names
                )
                pictures.append(draw(image, found, scores=False))
        save_sheet(self.folder / "batches.jpg", pictures[:PICTURES])

    def show_predictions(self, samples: Sequence[Sample], found: Sequence[Detections]) -> None:
        pictures = []
        for sample, every in zip(samples[:PICTURES], found, strict=False):
            image = Image.fromarray(read_image(sample.path))
            image.thumbnail((PICTURE_SIDE, PICTURE_SIDE))
            n, shrink = int((every.scores > CONF).sum()), np.float32(image.width / sample.width)
            sure = replace(
                every, boxes=every.boxes[:n] * shrink, scores=every.scores[:n], class_ids=every.class_ids[:n]
            )
            pictures.append(draw(np.asarray(image), sure))
        save_sheet(self.folder / "predictions.jpg", pictures)

    def close(self) -> None:
        self.board.close()
