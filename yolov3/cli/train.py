"""The `yolo-train` command. PyTorch is imported inside it, so that `--help` stays quick."""

import os
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from yolo_runtime.errors import YoloError
from yolo_runtime.support.commands import (
    PATH,
    SETTINGS,
    choice,
    parse_size,
    refusing,
    version_option,
)
from yolov3.cli.options import images_option, names_option
from yolov3.loading.locate import find_cfg
from yolov3.loading.run_folder import RunFolder
from yolov3.training.settings import CHOICES, Settings

if TYPE_CHECKING:
    from yolov3.training.loop import Progress

QUIET_SECONDS = 15  # between progress lines, where there is no terminal for a bar


@click.command(context_settings=SETTINGS)
@click.argument("data", required=False)
@click.option("--model", metavar="NAME|CFG", help="yolov3, yolov3-tiny, yolov3-spp or a cfg.  [default: yolov3-tiny]")
@click.option("--out", type=PATH, metavar="DIR", required=True, help="The run folder to make.")
@click.option("--size", type=parse_size, metavar="N|WxH", help="The network's input.  [default: the cfg's]")
@click.option("--epochs", type=int, help="Stop after this many passes over the data.")
@click.option("--minutes", type=float, help="Finish within this time, with the schedule fitted to it.")
@click.option("--weights", metavar="FILE", help="Start from .weights (whole or partial), .pth, .h5, a run or a name.")
@click.option("--freeze", type=choice(*CHOICES["freeze"]), help="Keep these layers of --weights as they are.")
@click.option("--resume", is_flag=True, help="Continue --out from its last checkpoint.")
@click.option("--recipe", type=choice(*CHOICES["recipe"]), help="[default: default]")
@click.option("--loss", type=choice(*CHOICES["loss"]), help="[default: the recipe's]")
@click.option("--anchors", metavar="FILE|cfg|cluster", help="[default: cluster, or with --weights, theirs]")
@names_option
@images_option
@click.option("--fit", type=choice(*CHOICES["fit"]), help="[default: the cfg's letter_box, else letterbox]")
@click.option("--batch", type=int, help="Images per update, over all processes.  [default: the recipe's]")
@click.option("--lr", type=float, help="The peak learning rate.  [default: the recipe's]")
@click.option("--flip/--no-flip", default=None, help="Mirror half the images.  [default: flip]")
@click.option("--seed", type=click.IntRange(0, 1 << 31), help="[default: 0]")
@click.option("--device", type=choice(*CHOICES["device"]), help="[default: cuda when present]")
@click.option("--workers", type=click.IntRange(0), help="Processes that augment.  [default: up to 8 on a GPU, else 0]")
@click.option("--cache-mb", type=click.IntRange(0), help="Memory for decoded images.  [default: 2048]")
@version_option
@refusing("train")
def main(out: Path, resume: bool, **options: Any) -> None:
    """Train on DATA: a Darknet, keras-yolo3, Pascal VOC, COCO or YOLO dataset.

    \b
    Examples:
      yolo-train cells/ --model yolov3-tiny --minutes 5 --out runs/cells
      yolo-train obj.data --model yolov3 --weights darknet53.conv.74 --epochs 100 --out runs/obj
      yolo-train --out runs/obj --resume
      torchrun --nproc-per-node 4 --no-python yolo-train coco/ --model yolov3 --out runs/coco
    """
    began, given = time.monotonic(), {key: value for key, value in options.items() if value is not None}
    if not resume and "data" not in given:
        raise YoloError("DATA is missing; name a dataset, or pass --resume")
    if "model" in given:  # a bad cfg is refused before the seconds that PyTorch takes
        find_cfg(given["model"]).with_size(given.get("size"))
    from yolov3.training import runs

    if resume:
        stored = runs.stored_settings(RunFolder(out))
        asked = runs.with_full_paths(Settings(**asdict(stored) | given))
        if changed := [key for key, value in asdict(asked).items() if value != getattr(stored, key)]:
            raise YoloError(
                f"{out}: --resume keeps the run's {changed[0]}; drop it, or start anew with --weights {out}"
            )
    steps = runs.resume(out, began=began) if resume else runs.train(Settings(**given), out, began=began)
    try:
        _follow(steps, out)
    except KeyboardInterrupt:
        started = RunFolder(out).settings.exists()
        click.echo(f"stopped; continue with: yolo-train --out {out} --resume" if started else "stopped", err=True)
        sys.exit(130)


def _follow(steps: Iterator["Progress"], out: Path) -> None:
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    console, leads = Console(stderr=True, markup=False, highlight=False), os.environ.get("RANK", "0") == "0"
    columns = BarColumn(20), TextColumn("{task.description}")
    best, last, printed = None, None, time.monotonic()
    bar = Progress(*columns, console=console, transient=True, disable=not (console.is_terminal and leads))
    task = bar.add_task("", total=1)
    try:
        for last in steps:
            bar.start()
            left = round(last.seconds * (1 - last.done) / last.done)
            line = f"epoch {last.epoch:.1f}, {last.done:.0%}, {left // 60}:{left % 60:02} left"
            line += "" if last.loss is None else f", loss {last.loss:.3f}"
            bar.update(task, completed=last.done, description=line)
            if last.scores:
                best = last.scores if last.best else best
                line += f", validation AP50 {100 * last.scores.ap50:.1f}, AP {100 * last.scores.ap:.1f}"
            if last.scores or (leads and bar.disable and time.monotonic() - printed > QUIET_SECONDS):
                console.print(line + " (best)" * last.best, soft_wrap=True)
                printed = time.monotonic()
    finally:
        bar.live.stop()
    if last and leads:
        result = f", validation AP50 {100 * best.ap50:.1f}, AP {100 * best.ap:.1f}" if best else ""
        click.echo(f"wrote {out}: {last.images:,} images in {last.seconds:.0f} s{result}")
