"""F1, precision and recall against the threshold, as SVG."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element

from yolov3.report.markup import tag
from yolov3.report.tables import LETTERS
from yolov3.scoring import thresholds_from
from yolov3.scoring.matching import count_outcomes
from yolov3.scoring.predictions import Predictions

LEFT = 40
TOP = 24
WIDTH = 660
HEIGHT = 260


def threshold_chart(models: Sequence[Predictions], conf: float) -> Element:
    marks = _axes()
    marks.append(tag("line", x1=_x(conf), x2=_x(conf), y1=_y(0), y2=_y(1), class_="chosen"))
    marks.append(tag("text", f"conf {conf:g}", x=_x(conf), y=TOP - 8, text_anchor="middle"))
    legend = []
    for letter, model in zip(LETTERS, models, strict=False):
        thresholds = thresholds_from(model.conf)
        counts = count_outcomes(model.matches, len(model.names), thresholds)
        for measure, values in (("F1", counts.f1), ("precision", counts.precision), ("recall", counts.recall)):
            curve = zip(thresholds, counts.mean(values), strict=True)
            points = " ".join(f"{_x(x):.1f},{_y(y):.1f}" for x, y in curve if not math.isnan(y))
            style = f"curve {letter} {measure}"
            marks.append(tag("polyline", points=points, class_=style))
            sample = tag("svg", tag("line", x1=0, x2=30, y1=5, y2=5, class_=style), width=30, height=10)
            legend.append(tag("span", sample, f" {letter}: {measure}" if len(models) > 1 else f" {measure}"))
        best = model.scores
        marks.append(tag("circle", cx=_x(best.best_conf), cy=_y(best.best_f1), r=4, class_=f"curve {letter} F1"))
    view = f"0 0 {LEFT + WIDTH + 20} {TOP + HEIGHT + 42}"
    chart = tag("svg", *marks, viewBox=view, class_="chart", role="img", aria_label="F1 against the threshold")
    return tag("figure", chart, tag("figcaption", *legend, class_="legend"))


def _axes() -> list[Element]:
    marks = [tag("text", "threshold (--conf)", x=_x(0.5), y=_y(0) + 36, text_anchor="middle")]
    for step in range(6):
        at = step / 5
        marks.append(tag("line", x1=_x(0), x2=_x(1), y1=_y(at), y2=_y(at), class_="grid"))
        marks.append(tag("text", f"{100 * at:.0f}", x=_x(0) - 8, y=_y(at) + 4, text_anchor="end"))
        marks.append(tag("text", f"{at:g}", x=_x(at), y=_y(0) + 18, text_anchor="middle"))
    return marks


def _x(fraction: float) -> float:
    return LEFT + WIDTH * float(fraction)


def _y(fraction: float) -> float:
    return TOP + HEIGHT * (1 - float(fraction))
