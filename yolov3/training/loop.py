"""The training loop."""

import itertools
import logging
import math
import os
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace

import torch

from yolo_runtime.errors import YoloError
from yolov3.data.dataset import Dataset
from yolov3.loading.run_folder import RunFolder
from yolov3.loading.weights import write_weights
from yolov3.nn.model import Model
from yolov3.scoring import Scores
from yolov3.training.batches import Batches, start_worker
from yolov3.training.journal import Journal, Row
from yolov3.training.learner import Learner
from yolov3.training.losses import Terms
from yolov3.training.ranks import Ranks
from yolov3.training.recipes import Stage, choose_recipe
from yolov3.training.settings import Settings
from yolov3.training.state import State, load_checkpoint, save_checkpoint
from yolov3.training.validate import validate

log = logging.getLogger("yolo")
LOG_STEPS = 25
CHECKPOINT_SECONDS = 30
TRAINED_PER_VALIDATED = 60  # images; it keeps validation to a few percent of the time


@dataclass(frozen=True)
class Progress:
    step: int
    epoch: float
    images: int
    done: float  # the share of the run
    seconds: float
    loss: float | None  # the latest logged mean
    scores: Scores | None = None  # set on the steps that validated
    best: bool = False  # whether that validation replaced best.weights


class Loop:
    def __init__(self, settings: Settings, run: RunFolder, model: Model, dataset: Dataset, ranks: Ranks, began: float):
        self.settings, self.run, self.ranks = settings, run, ranks
        gpu = ranks.device.type == "cuda"
        self.recipe = recipe = choose_recipe(settings, model.cfg, gpu=gpu)
        self.workers = (
            min(8, (os.cpu_count() or 1) // ranks.size) * gpu if settings.workers is None else settings.workers
        )
        cache = (settings.cache_mb << 20) // max(1, self.workers)
        self.batches = Batches(dataset.split("train"), model.fit, recipe, ranks, settings.seed, cache)
        self.validation = dataset.split("val")
        self.learner = Learner(model, recipe, ranks)
        self.model = replace(model, network=self.learner.result)
        self.state = load_checkpoint(run.checkpoint, self.learner) if run.checkpoint.exists() else State()
        self.began = began - self.state.seconds
        per_epoch = self.batches.steps_per_epoch
        usual = max(recipe.steps or 0, (recipe.epochs or 0) * per_epoch)
        self.steps = settings.epochs * per_epoch if settings.epochs else math.inf if settings.minutes else usual
        # What --minutes keeps back for the last validation and checkpoint, until those have been timed.
        self.reserve = 2 + len(self.validation) * 0.03
        self.figures: list[Terms] = []

    def __iter__(self) -> Iterator[Progress]:
        if self.state.finished:
            log.info("%s: this run has already finished", self.run.path)
            return
        (width, height), half = self.batches.window, str(self.learner.half or torch.float32).removeprefix("torch.")
        log.info(
            "training: batches of %d at %d x %d, %s on %s", self.batches.batch, width, height, half, self.ranks.device
        )
        if not self.ranks.leads:
            yield from self._steps(None)
            return
        with closing(Journal(self.run.path, self.state.step)) as journal:
            journal.show_batches(
                [self.batches[step] for step in range(math.ceil(12 / self.batches.share))], self.model.names
            )
            yield from self._steps(journal)

    def _steps(self, journal: Journal | None) -> Iterator[Progress]:
        state, stage, saved = self.state, None, time.monotonic()
        done = self.ranks.agree(self._done())[0]
        loader = torch.utils.data.DataLoader(
            self.batches,
            batch_size=None,
            sampler=itertools.count(state.step),
            num_workers=self.workers,
            worker_init_fn=start_worker,
            pin_memory=self.ranks.device.type == "cuda",
        )
        for batch in loader:
            if stage is not (
                current := next((s for s in self.recipe.stages if done < s.until), self.recipe.stages[-1])
            ):
                stage = current
                self.learner.freeze(stage.freeze)
            lr_factor = self.recipe.schedule(state.step, done) * current.lr_factor * state.lr_cut
            torch.manual_seed(
                (self.settings.seed * 1_000_003 + state.step) * self.ranks.size + self.ranks.rank
            )  # dropout
            self.figures.append(self.learner.update(batch, state.step, lr_factor))
            state.step += 1
            done, overdue = self.ranks.agree(self._done(), time.monotonic() - saved > CHECKPOINT_SECONDS)
            state.finished = done >= 1
            validates = state.finished or (self._validation_is_due(current) and (done < 0.9 or bool(current.cut_after)))
            if validates or overdue or state.step % LOG_STEPS == 0:
                self._log(journal, lr_factor, thorough=validates or bool(overdue))
            paused = time.monotonic()
            scores, best = self._validate(journal, current) if validates and journal else (None, False)
            if validates:
                state.validated_step = state.step
                state.lr_cut, finished = self.ranks.agree(state.lr_cut, state.finished)
                state.finished = bool(finished)
            if journal and (validates or overdue):
                self._save(journal)
                saved = time.monotonic()
                self.reserve = 1 + 1.2 * (saved - paused) if validates else self.reserve
            loss = state.rows[-1]["loss"] if state.rows else None
            yield Progress(state.step, self._epoch, self._images, min(done, 1), self._seconds, loss, scores, best)
            if state.finished:
                return

    @property
    def _seconds(self) -> float:
        return time.monotonic() - self.began

    @property
    def _epoch(self) -> float:
        return self.state.step / self.batches.steps_per_epoch

    @property
    def _images(self) -> int:
        return self.state.step * self.batches.batch

    def _done(self) -> float:
        budget = 60 * (self.settings.minutes or math.inf)
        return max(self.state.step / self.steps, self._seconds / max(budget - self.reserve, budget / 2))

    def _validation_is_due(self, stage: Stage) -> bool:
        """By counts, never by the clock, so that a resumed run validates where an unbroken one does."""
        trained = (self.state.step - self.state.validated_step) * self.batches.batch
        enough = bool(stage.cut_after) or trained >= max(2000, TRAINED_PER_VALIDATED * len(self.validation))
        return enough and self.state.step % self.batches.steps_per_epoch == 0

    def _log(self, journal: Journal | None, lr_factor: float, *, thorough: bool) -> None:
        """The only place where the host waits for the device. A thorough check precedes every write of weights."""
        if not (self.learner.is_sound() if thorough else self.learner.finite):
            kept = "the last good checkpoint is kept" if self.run.checkpoint.exists() else "nothing was saved"
            raise YoloError(
                f"{self.run.path}: the loss is not finite by step {self.state.step}, and {kept}; try a lower --lr"
            )
        means = torch.stack([torch.stack(list(terms.values())) for terms in self.figures]).nanmean(0).tolist()
        row: Row = {"step": self.state.step, "epoch": self._epoch, "images": self._images, "seconds": self._seconds}
        row |= {"lr": self.recipe.lr * lr_factor} | dict(zip(self.figures[0], means, strict=True))
        self.figures.clear()
        self.state.rows.append(row)
        if journal:
            journal.add(row)

    def _validate(self, journal: Journal, stage: Stage) -> tuple[Scores, bool]:
        state, (scores, loss, found) = self.state, validate(self.model, self.validation, self.recipe.loss)
        row = {"val/loss": loss, "val/ap": scores.ap, "val/ap50": scores.ap50, "val/ap75": scores.ap75}
        state.rows[-1] |= row
        journal.add({"step": state.step} | row)
        state.watch_plateau(loss, stage)
        best = (fitness := (scores.ap + scores.ap50) / 2) >= state.best_fitness
        if best:
            state.best_fitness = fitness
            write_weights(self.run.best, self.model.network, seen=self._images)
            journal.show_predictions(self.validation, found)
        return scores, best

    def _save(self, journal: Journal) -> None:
        write_weights(self.run.last, self.model.network, seen=self._images)
        journal.save(self.state.rows)
        self.state.seconds = self._seconds
        save_checkpoint(self.run.checkpoint, self.learner, self.state)
