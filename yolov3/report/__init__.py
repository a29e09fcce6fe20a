"""One page that shows where a model fails. It holds its pictures and has no script, so it opens offline."""

from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from yolo_runtime.errors import YoloError
from yolo_runtime.support.files import StrPath, write_text
from yolov3.report import curves, gallery, tables
from yolov3.report.markup import section, tag
from yolov3.scoring.predictions import Predictions

WORST_IMAGES = 12
DIFFERING_IMAGES = 6
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def report_page(folder: StrPath) -> Path:
    return Path(folder, "report.html")


def write_report(
    folder: StrPath, predictions: Predictions, against: Predictions | None = None, *, conf: float | None = None
) -> Path:
    """Write the page, and return its path. Errors are counted above `conf`: by default, the first model's best."""
    models = [predictions, against] if against else [predictions]
    if against and (against.samples != predictions.samples or len(against.names) != len(predictions.names)):
        raise YoloError("against: the two differ in their images or classes; get both from one call of predict")
    least = max(model.conf for model in models)
    conf = predictions.scores.best_conf if conf is None else conf
    if not least <= conf <= 1:
        raise YoloError(f"report-conf: {conf:g} was not measured; use {least:g} to 1, or lower --conf")

    title = " against ".join(model.model for model in models)
    head = tag(
        "head",
        tag("meta", charset="utf-8"),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="Content-Security-Policy", content=POLICY),
        tag("title", title),
        tag("style", resources.files(__name__).joinpath("style.css").read_text(encoding="utf-8")),
    )
    body = tag("body", tag("h1", title), *_figures(models, conf), *_pictures(models, conf), _data(predictions))
    html = ElementTree.tostring(tag("html", head, body, lang="en"), "us-ascii", "html").decode()
    write_text(report_page(folder), f"<!doctype html>\n{html}\n")
    return report_page(folder)


def _figures(models: Sequence[Predictions], conf: float) -> list[ElementTree.Element]:
    first = models[0]
    best = " and ".join(f"{100 * model.scores.best_f1:.1f} at {model.scores.best_conf:g}" for model in models)
    return [
        section(
            "Totals",
            f"{len(first.samples)} images of {first.dataset.origin} (split: {first.split}). A detection counts if it "
            f"scores over {conf:g}, and is a hit if it overlaps a label of its class by an IoU of 0.5. AP, precision, "
            "recall and F1 are means over the labelled classes, in points.",
            tables.totals(models, conf),
        ),
        section("Threshold", f"A circle marks the best F1: {best}.", curves.threshold_chart(models, conf)),
        section("Classes", "Those with the most errors come first.", tables.classes(models, conf)),
        section(
            "Object size",
            "By area in the image's pixels: small is under 32 \u00d7 32, and large is over 96 \u00d7 96.",
            tables.sizes(models),
        ),
        section(
            "Confusion",
            "Rows are what was labelled, and columns what was detected. The last column holds objects on which "
            "nothing was detected, and the last row detections with no object of their own.",
            tag("div", *tables.confusion_matrices(models, conf), class_="matrices"),
        ),
    ]


def _pictures(models: Sequence[Predictions], conf: float) -> list[ElementTree.Element]:
    errors = np.array([[match.errors(conf) for match in model.matches] for model in models])  # (model, image)

    def ranked(title: str, explanation: str, key: NDArray[np.int64], most: int) -> ElementTree.Element:
        indices = [index for index in np.argsort(-key, kind="stable")[:most].tolist() if key[index]]
        if not indices:
            return section(title, "There are none.")
        return section(title, explanation, gallery.legend(), gallery.gallery(models, indices, conf))

    explanation = "Those with the most misses and false alarms. Point at a box for its name."
    worst = ranked("Worst images", explanation, errors.max(0), WORST_IMAGES)
    if len(models) == 1:
        return [worst]
    explanation = "The images on which the two differ most in their number of errors."
    return [ranked("Differences", explanation, np.ptp(errors, axis=0), DIFFERING_IMAGES), worst]


def _data(predictions: Predictions) -> ElementTree.Element:
    return section("Data", "What was read.", tag("pre", "\n".join(predictions.dataset.summary())))
