"""The batch for each step, as a pure function of the seed and the step, so that a resumed run sees the same ones."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from yolo_runtime.images import Pixels, read_image
from yolov3.data.dataset import Sample
from yolov3.nn.fit import Fit
from yolov3.training.anchors import network_sizes
from yolov3.training.augment import augment
from yolov3.training.ranks import Ranks
from yolov3.training.recipes import Recipe

LEAST_CROP = 256
CROP_PER_OBJECT = 1.6
RANDOM_SIZE_RANGE, RANDOM_SIZE_STEPS = 1.4, 10  # as in AlexeyAB's Darknet


class Batch(NamedTuple):
    images: Tensor  # (batch, height, width, 3) uint8
    truths: Tensor  # (n, 6): the image's index, the class id, then xyxy in pixels


class ImageCache:
    """Keeps decoded images, shrunk to what training can use, until the budget is spent.

    Nothing is evicted: an epoch visits every image once, so eviction would only turn hits into misses.
    """

    def __init__(self, fit: Fit, budget: int) -> None:
        self.fit, self.budget = fit, budget
        self._images: dict[int, Pixels] = {}

    def get(self, index: int, sample: Sample) -> Pixels:
        if index in self._images:
            return self._images[index]
        pixels, at = read_image(sample.path), self.fit.place(sample.height, sample.width)
        if (shrink := 1.6 * max(at.width / sample.width, at.height / sample.height)) < 1:
            pixels = cv2.resize(pixels, (math.ceil(sample.width * shrink), math.ceil(sample.height * shrink)))
        if pixels.nbytes <= self.budget:
            self._images[index] = pixels
            self.budget -= pixels.nbytes
        return pixels


class Batches(torch.utils.data.Dataset[Batch]):
    """Indexed by step. Each process gets its own share of the step's images."""

    def __init__(
        self, samples: Sequence[Sample], fit: Fit, recipe: Recipe, ranks: Ranks, seed: int, cache: int
    ) -> None:
        self.samples, self.fit, self.rank, self.seed = samples, fit, ranks.rank, seed
        # Not the whole recipe: workers that are spawned get this object by pickle, which takes no schedule.
        self.augmentation, self.random_sizes = recipe.augmentation, recipe.random_sizes
        self.share = math.ceil(recipe.batch / ranks.size)
        self.batch = self.share * ranks.size
        self.steps_per_epoch = math.ceil(len(samples) / self.batch)
        self.window = crop_size(samples, fit) if recipe.crops else (fit.width, fit.height)
        self.cache = ImageCache(fit, cache)

    def __getitem__(self, step: int) -> Batch:
        fit, window = self.fit, self.window
        if self.random_sizes:
            factor = RANDOM_SIZE_RANGE ** np.random.default_rng([self.seed, 0, step // RANDOM_SIZE_STEPS]).uniform(
                -1, 1
            )
            width, height = (max(2, round(side * factor / fit.stride)) * fit.stride for side in window)
            fit, window = replace(fit, width=width, height=height), (width, height)
        epoch, offset = divmod(step, self.steps_per_epoch)
        first = offset * self.batch + self.rank * self.share
        order = _order(len(self.samples), self.seed, epoch).take(range(first, first + self.share), mode="wrap")
        images, truths = [], []
        for slot, index in enumerate(order):
            rng = np.random.default_rng([self.seed, 1, step, self.rank * self.share + slot])
            picks = [*rng.integers(len(self.samples), size=3), index]
            picture, found = augment(functools.partial(self._next, picks), window, fit, self.augmentation, rng)
            images.append(picture)
            truths.append(np.insert(found, 0, slot, axis=1))
        return Batch(torch.from_numpy(np.stack(images)), torch.from_numpy(np.concatenate(truths)))

    def _next(self, picks: list[int]) -> tuple[Sample, Pixels]:
        index = int(picks.pop())
        return self.samples[index], self.cache.get(index, self.samples[index])


def start_worker(_: int) -> None:
    cv2.setNumThreads(0)  # OpenCV's thread pool does not survive a fork


def crop_size(samples: Sequence[Sample], fit: Fit) -> tuple[int, int]:
    """The smallest window that holds most objects with some context: a step costs in proportion to its area."""
    objects = np.quantile(network_sizes(samples, fit), 0.9, axis=0)
    inputs = np.quantile([fit.input_size(sample.height, sample.width)[::-1] for sample in samples], 0.75, axis=0)
    sides = np.minimum(np.maximum(CROP_PER_OBJECT * objects, LEAST_CROP), inputs)
    width, height = (max(2, round(side / fit.stride)) * fit.stride for side in sides)
    return width, height


@functools.lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, 2, epoch]).permutation(count)
