"""The report's tables. Each takes one model's predictions, or two models' to set side by side."""

from collections.abc import Sequence
from xml.etree.ElementTree import Element

import numpy as np

from yolov3.report.markup import header, row, table, tag
from yolov3.scoring.matching import Counts, confusion, count_outcomes
from yolov3.scoring.predictions import AREAS, Predictions

LETTERS = "AB"
CONFUSED_CLASSES = 16
CLASS_COLUMNS = ("AP50", "precision", "recall", "hits", "misses", "false alarms")
AP_COLUMNS = ("AP", "AP50", "AP75")
GREEN = "26 158 100"
RED = "220 70 50"
GREY = "120 128 140"
NONE = "\N{EN DASH}"


def titles(models: Sequence[Predictions]) -> list[str]:
    if len(models) == 1:
        return [models[0].model]
    return [f"{letter}: {model.model}" for letter, model in zip(LETTERS, models, strict=True)]


def totals(models: Sequence[Predictions], conf: float) -> Element:
    figures = []
    for model in models:
        scores = model.scores
        counts = _counts(model, conf)
        means = [counts.mean(values)[0] for values in (counts.precision, counts.recall, counts.f1)]
        tallies = [counts.hits.sum(), counts.labels.sum() - counts.hits.sum(), counts.false_alarms.sum()]
        figures.append(([scores.ap, scores.ap50, scores.ap75, *means], tallies))
    rows = [
        row(title, [*map(_points, fractions), *map(str, tallies)])
        for title, (fractions, tallies) in zip(titles(models), figures, strict=True)
    ]
    if len(models) > 1:
        fractions, tallies = (np.subtract(second, first).tolist() for first, second in zip(*figures, strict=True))
        rows.append(row("B minus A", [*(_points(x, "+z") for x in fractions), *(f"{x:+d}" for x in tallies)]))
    return table([header(["model", *AP_COLUMNS, "precision", "recall", "F1", *CLASS_COLUMNS[3:]])], rows)


def classes(models: Sequence[Predictions], conf: float) -> Element:
    counts = [_counts(model, conf) for model in models]
    labels = counts[0].labels
    errors = np.sum([labels - one.hits[0] + one.false_alarms[0] for one in counts], axis=0)
    ap50s = [dict(zip(np.flatnonzero(labels), (c.ap50 for c in model.scores.classes), strict=True)) for model in models]
    rows = []
    for class_id in np.argsort(-errors, kind="stable"):
        if labels[class_id] or errors[class_id]:
            groups = [
                _class_cells(one, ap50.get(class_id, np.nan), class_id) for one, ap50 in zip(counts, ap50s, strict=True)
            ]
            rows.append(row(models[0].names[class_id], [str(labels[class_id]), *_side_by_side(groups)]))
    return table(_headers(models, ["class", "labels"], CLASS_COLUMNS), rows)


def sizes(models: Sequence[Predictions]) -> Element:
    boxes = np.concatenate([sample.boxes[~sample.ignored] for sample in models[0].samples])
    areas = (boxes[:, 2:] - boxes[:, :2]).prod(1)
    rows = []
    for size, (least, most) in AREAS.items():
        groups = [[_points(x) for x in model.ap_by_size.get(size, (np.nan,) * 3)] for model in models]
        rows.append(row(size, [str(np.sum((least <= areas) & (areas < most))), *_side_by_side(groups)]))
    return table(_headers(models, ["size", "labels"], AP_COLUMNS), rows)


def confusion_matrices(models: Sequence[Predictions], conf: float) -> list[Element]:
    """Of many classes, those most taken for one another have a row and a column each, and the rest share one."""
    names = models[0].names
    matrices = [confusion(model.matches, len(names), conf) for model in models]
    total = np.sum(matrices, axis=0)
    involved = (total.sum(0) + total.sum(1))[:-1]
    between_classes = total[:-1, :-1] * ~np.eye(len(names), dtype=bool)
    confused = between_classes.sum(0) + between_classes.sum(1)
    ranked = [class_id for class_id in np.lexsort((-involved, -confused)).tolist() if involved[class_id]]
    groups = [(names[class_id], [class_id]) for class_id in ranked[:CONFUSED_CLASSES]]
    if rest := ranked[CONFUSED_CLASSES:]:
        groups.append((names[rest[0]] if len(rest) == 1 else f"{len(rest)} others", rest))
    groups.append(("background", [len(names)]))

    figures = []
    for title, matrix in zip(titles(models), matrices, strict=True):
        rows = []
        for name, labelled in groups:
            values = [int(matrix[np.ix_(labelled, detected)].sum()) for _, detected in groups]
            colours = [RED if detected != labelled else GREEN if len(labelled) == 1 else GREY for _, detected in groups]
            rows.append(row(name, (_shaded(x, sum(values), colour) for x, colour in zip(values, colours, strict=True))))
        columns = tag("tr", tag("td"), *(tag("th", tag("span", name), scope="col") for name, _ in groups))
        figures.append(tag("figure", tag("figcaption", title), table([columns], rows, class_="confusion")))
    return figures


def _counts(model: Predictions, conf: float) -> Counts:
    return count_outcomes(model.matches, len(model.names), np.array([conf]))


def _class_cells(counts: Counts, ap50: float, class_id: int) -> list[str]:
    fractions = [ap50, counts.precision[0, class_id], counts.recall[0, class_id]]
    hits = counts.hits[0, class_id]
    tallies = [hits, counts.labels[class_id] - hits, counts.false_alarms[0, class_id]]
    return [*map(_points, fractions), *map(str, tallies)]


def _side_by_side(groups: Sequence[Sequence[str]]) -> list[Element]:
    """Each figure of A beside the same of B, which is marked where it differs."""
    cells = []
    for first, *others in zip(*groups, strict=True):
        cells.append(tag("td", first, class_="first" if others else ""))
        cells += [tag("td", other, class_="same" if other == first else "changed") for other in others]
    return cells


def _headers(models: Sequence[Predictions], shared: Sequence[str], columns: Sequence[str]) -> list[Element]:
    if len(models) == 1:
        return [header([*shared, *columns])]
    spanning = [*(tag("th", x, rowspan=2) for x in shared), *(tag("th", x, colspan=2, class_="pair") for x in columns)]
    return [tag("tr", *spanning), tag("tr", *(tag("th", letter, class_="letter") for letter in LETTERS * len(columns)))]


def _shaded(count: int, row_total: int, colour: str) -> Element:
    if not count:
        return tag("td")
    return tag("td", str(count), style=f"background: rgb({colour} / {0.1 + 0.55 * count / row_total:.2f})")


def _points(fraction: float, sign: str = "") -> str:
    return NONE if np.isnan(fraction) else f"{100 * fraction:{sign}.1f}"
