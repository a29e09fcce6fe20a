"""Making one training picture: scale, aspect, shift, flip, HSV and mosaic."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray

from yolo_runtime.images import Pixels
from yolov3.data.dataset import Sample
from yolov3.nn.fit import Fit

Truths = NDArray[np.float32]  # (n, 5): class id, then xyxy in the picture's pixels
LEAST_VISIBLE = 0.3  # a box that is cut to less than this share of its area is no longer a target
SHIFT = 0.1  # how far past its edge an image may slide, as a share of the window
ON_AN_OBJECT = 0.7  # the share of windows that are made to hold an object's centre


@dataclass(frozen=True)
class Augmentation:
    scale: tuple[float, float] = (1, 1)  # relative to the size that the image has at inference
    aspect: float = 1  # this and the next two: a factor of up to this much, or its inverse
    saturation: float = 1
    exposure: float = 1
    hue: float = 0  # of a full turn
    flip: bool = True
    mosaic: float = 0  # the share of pictures made of four images


def augment(
    draw: Callable[[], tuple[Sample, Pixels]], size: tuple[int, int], fit: Fit, how: Augmentation, rng: Generator
) -> tuple[Pixels, Truths]:
    """Fill a (width, height) picture from one `draw`, or from four. The pixels drawn may have been shrunk."""
    width, height = size
    windows = [(0, 0, width, height)]
    if rng.random() < how.mosaic:
        x, y = (int(side * rng.uniform(0.3, 0.7)) for side in size)
        windows = [(0, 0, x, y), (x, 0, width, y), (0, y, x, height), (x, y, width, height)]
    picture = np.empty((height, width, 3), np.uint8)
    truths = []
    for left, top, right, bottom in windows:
        window = np.array([right - left, bottom - top])
        picture[top:bottom, left:right], found = _window(*draw(), window, fit, how, rng)
        truths.append(found + np.array([0, left, top, left, top], np.float32))
    return picture, np.concatenate(truths)


def _window(
    sample: Sample, pixels: Pixels, window: NDArray[np.int64], fit: Fit, how: Augmentation, rng: Generator
) -> tuple[Pixels, Truths]:
    at = fit.place(sample.height, sample.width)
    original = np.array([sample.width, sample.height])
    zoom = math.exp(rng.uniform(*np.log(how.scale)))
    stretch = math.sqrt(_factor(how.aspect, rng))
    extent = np.array([at.width * stretch, at.height / stretch]) * zoom
    boxes = sample.boxes[~sample.ignored].reshape(-1, 2, 2) * (extent / original)  # (box, corner, xy)
    mirrored = how.flip and rng.random() < 0.5
    if mirrored:
        boxes[:, :, 0] = extent[0] - boxes[:, ::-1, 0]

    slack = SHIFT * window * (how.scale != (1, 1))
    least = np.minimum(window - extent, 0) - slack
    most = np.maximum(window - extent, 0) + slack
    offset = rng.uniform(least, most)
    if len(boxes) and rng.random() < ON_AN_OBJECT:
        centre = boxes[rng.integers(len(boxes))].mean(0)
        offset = rng.uniform(*np.clip([0.15 * window - centre, 0.85 * window - centre], least, most))

    scale = extent / pixels.shape[1::-1]
    shift = offset.copy()
    if mirrored:
        scale[0] = -scale[0]
        shift[0] += extent[0]
    matrix = np.column_stack([np.diag(scale), shift + (scale - 1) / 2])  # OpenCV counts from pixel centres
    warped = cv2.warpAffine(pixels, matrix, window.tolist(), borderValue=(round(255 * fit.fill),) * 3)

    visible = np.clip(boxes + offset, 0, window)
    sides = visible[:, 1] - visible[:, 0]
    keep = (sides.prod(1) >= LEAST_VISIBLE * (boxes[:, 1] - boxes[:, 0]).prod(1)) & (sides.min(1) >= 1)
    truths = np.column_stack([sample.class_ids[~sample.ignored], visible.reshape(-1, 4)])[keep]
    return _recolour(warped, how, rng), truths.astype(np.float32)


def _recolour(pixels: Pixels, how: Augmentation, rng: Generator) -> Pixels:
    if (how.hue, how.saturation, how.exposure) == (0, 1, 1):
        return pixels
    levels = np.arange(256)
    hue = np.rint(levels + 180 * rng.uniform(-how.hue, how.hue)) % 180  # OpenCV's full turn is 180
    table = np.dstack([hue, levels * _factor(how.saturation, rng), levels * _factor(how.exposure, rng)])
    shifted = cv2.LUT(cv2.cvtColor(pixels, cv2.COLOR_RGB2HSV), np.rint(table).clip(0, 255).astype(np.uint8))
    return np.asarray(cv2.cvtColor(shifted, cv2.COLOR_HSV2RGB))


def _factor(most: float, rng: Generator) -> float:
    return float(most ** rng.uniform(-1, 1))
