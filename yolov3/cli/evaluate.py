"""The `yolo-eval` command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

import click

from yolo_runtime.choices import FitName
from yolo_runtime.support.commands import (
    PATH,
    SETTINGS,
    choice,
    parse_size,
    print_table,
    provider_option,
    refusing,
    version_option,
)
from yolo_runtime.support.files import protect_inputs, write_text
from yolov3.cli.options import images_option, names_option
from yolov3.evaluation import is_onnx_file, predict
from yolov3.loading.locate import names_beside
from yolov3.report import report_page, write_report
from yolov3.scoring import EVAL_CONF, Scores

if TYPE_CHECKING:
    from yolov3.nn.model import Model


@click.command(context_settings=SETTINGS)
@click.argument("source", nargs=-1, required=True, type=PATH, metavar="MODEL")
@click.argument("data", type=PATH)
@click.option("--split", metavar="NAME", help="train, val, test or all.  [default: val, test or all, as DATA has]")
@click.option("--report", type=PATH, metavar="DIR", help="Write DIR/report.html, a page that shows what fails.")
@click.option("--report-conf", type=float, help="Count the report's errors above this.  [default: the best F1's]")
@click.option("--against", type=PATH, metavar="OTHER", help="Score this ONNX file or run on the same images too.")
@click.option("--json", "json_path", type=PATH, help="Write the scores here, as fractions of 1.")
@click.option("--plot", type=PATH, help="Write the precision-recall curves to this PNG.")
@names_option
@images_option
@click.option("--conf", default=EVAL_CONF, show_default=True, help="Score detections above this.")
@click.option("--iou", type=float, help="The overlap at which NMS drops a box.  [default: the model's]")
@click.option("--tile", is_flag=True, help="Detect on overlapping tiles, as yolo-detect --tile does.")
@click.option("--size", type=parse_size, metavar="N|WxH", help="For CFG WEIGHTS or a run: the network's input.")
@click.option("--fit", type=choice(*get_args(FitName)), help="For CFG WEIGHTS or a run.  [default: as trained]")
@provider_option
@version_option
def main(source: tuple[Path, ...], **options: Any) -> None:
    """Score MODEL on DATA with COCO's metrics. MODEL is an ONNX file, a run folder, or CFG WEIGHTS.

    \b
    Examples:
      yolo-eval cells.onnx cells/ --report report/
      yolo-eval cells.onnx cells/ --against cells-int8.onnx --report report/
      yolo-eval runs/cells cells/ --split test --json scores.json --plot curves.png
      yolo-eval obj.cfg obj.weights obj.data
    """
    if len(source) > 2:
        raise click.UsageError("give one model and one dataset; a second model goes after --against")
    if is_onnx_file(source[0]) and (len(source) > 1 or options["size"] or options["fit"]):
        raise click.UsageError(f"{source[0]} is no cfg or run, so it takes no WEIGHTS, --size or --fit")
    extras = ["eval"]
    if not all(map(is_onnx_file, filter(None, (source[0], options["against"])))):
        extras.append("models")
    if options["plot"]:
        extras.append("plots")
    refusing(",".join(extras))(_score)(source, **options)


def _score(
    source: tuple[Path, ...],
    data: Path,
    *,
    against: Path | None,
    report: Path | None,
    report_conf: float | None,
    json_path: Path | None,
    plot: Path | None,
    names: str | None,
    images: str | None,
    size: tuple[int, int] | None,
    fit: FitName | None,
    **how: Any,
) -> None:
    from yolov3.data.formats import load_dataset

    if plot:
        from yolov3.plots import plot_precision_recall

    dataset = load_dataset(data, images=images, names=names)
    others = [against] if against else []
    inputs = [*source, *others, data, *dataset.files, *(sample.path for sample in dataset.split("all"))]
    protect_inputs(filter(None, (json_path, plot, report and report_page(report))), inputs)
    model = _load(source, names, size, fit) if len(source) > 1 or size or fit else source[0]
    first, *rest = predictions = predict([model, *others], dataset, **how)

    for one in predictions:
        if rest:
            click.echo(f"\n{one.model}")
        _print(one.scores)
    for other in rest:
        ap = 100 * (other.scores.ap - first.scores.ap)
        ap50 = 100 * (other.scores.ap50 - first.scores.ap50)
        click.echo(f"\n{other.model} minus {first.model}: AP {ap:+.1f}, AP50 {ap50:+.1f}")
    if json_path:
        record = asdict(first.scores) | ({"against": asdict(rest[0].scores)} if rest else {})
        write_text(json_path, json.dumps(record, default=lambda array: array.round(4).tolist()) + "\n")
    if plot:
        plot_precision_recall(plot, first.scores)
    if report:
        click.echo(f"wrote {write_report(report, *predictions, conf=report_conf)}", err=True)


def _load(source: tuple[Path, ...], names: str | None, size: tuple[int, int] | None, fit: FitName | None) -> "Model":
    """`--names` is for the dataset, and for the model too where that has none of its own."""
    from yolov3.sources import load_model

    unnamed = len(source) > 1 and not source[0].is_dir() and not names_beside(source[0])
    return load_model(*source, names=names if unnamed else None, size=size, fit=fit)


def _print(scores: Scores) -> None:
    rows = [(one.name, one.boxes, *_points(one.ap, one.ap50, one.ap75)) for one in scores.classes]
    boxes = sum(one.boxes for one in scores.classes)
    rows.append(("all", boxes, *_points(scores.ap, scores.ap50, scores.ap75)))
    print_table(("class", "boxes", "AP", "AP50", "AP75"), rows)
    advice = f"at --conf {scores.best_conf:g}" if scores.best_f1 else "as no hit scores over 0.01; train for longer"
    click.echo(f"{scores.images} images; the best F1 is {scores.best_f1:.3f}, {advice}")


def _points(*fractions: float) -> list[str]:
    return [f"{100 * fraction:.1f}" for fraction in fractions]
