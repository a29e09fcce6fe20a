"""The `yolo-eval` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from yolo_runtime.detections import IOU
from yolo_runtime.support.commands import (
    PATH,
    SETTINGS,
    print_table,
    provider_option,
    refusing,
    version_option,
)
from yolo_runtime.support.files import protect_inputs, write_text
from yolov3.cli.options import images_option, names_option


@click.command(context_settings=SETTINGS)
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("--split", metavar="NAME", help="train, val, test or all.  [default: val]")
@click.option("--json", "json_path", type=PATH, help="Write the scores here, as fractions of 1.")
@click.option("--plot", type=PATH, help="Write the precision-recall curves to this PNG.")
@names_option
@images_option
@click.option("--conf", default=0.005, show_default=True, help="Score detections above this.")
@click.option("--iou", default=IOU, show_default=True, help="The overlap at which NMS drops a box.")
@provider_option
@version_option
@refusing("eval")
def main(
    model: Path,
    data: Path,
    json_path: Path | None,
    plot: Path | None,
    names: str | None,
    images: str | None,
    **how: Any,
) -> None:
    """Score MODEL, an ONNX file or a run folder, on DATA with COCO's metrics.

    \b
    Examples:
      yolo-eval cells.onnx cells/ --split test --json scores.json --plot curves.png
      yolo-eval runs/cells cells/
    """
    from yolov3 import evaluation
    from yolov3.data.formats import load_dataset

    dataset = load_dataset(data, images=images, names=names)
    inputs = [model, *dataset.files, *(sample.path for sample in dataset.split("all"))]
    protect_inputs([path for path in (json_path, plot) if path], inputs)
    scores = evaluation.evaluate(model, dataset, **how)
    if json_path:
        write_text(json_path, json.dumps(asdict(scores), default=lambda array: array.round(4).tolist()) + "\n")
    if plot:
        from yolov3.plots import plot_precision_recall

        plot_precision_recall(plot, scores)
    rows = [(one.name, one.boxes, one.ap, one.ap50, one.ap75) for one in scores.classes]
    rows.append(("all", sum(one.boxes for one in scores.classes), scores.ap, scores.ap50, scores.ap75))
    print_table(
        ("class", "boxes", "AP", "AP50", "AP75"), [(*row[:2], *(f"{100 * x:.1f}" for x in row[2:])) for row in rows]
    )
    click.echo(f"{scores.images} images; the best F1 is {scores.best_f1:.3f}, at --conf {scores.best_conf:.2f}")
