"""A page made from a few boxes placed by hand, read back by a real browser."""

import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from yolo_runtime import Detections, YoloError
from yolov3 import load_dataset
from yolov3.report import write_report
from yolov3.scoring.predictions import Predictions

ODD = "</style><b>cat</b> & 'co' \u732b"
NAMES = (ODD, "dog")
LEFT, RIGHT, EMPTY = [10, 10, 30, 30], [100, 10, 150, 60], [10, 70, 30, 90]


@pytest.fixture
def two(tmp_path):
    """Both images have the odd class on the left and a dog on the right. The second model is perfect."""
    for name in ("a&b.png", "good.png"):
        Image.new("RGB", (200, 100), "teal").save(tmp_path / name)
    (tmp_path / "val.txt").write_text("".join(f"{n}.png 10,10,30,30,0 100,10,150,60,1\n" for n in ("a&b", "good")))
    (tmp_path / "classes.txt").write_text("\n".join(NAMES), encoding="utf-8")
    dataset = load_dataset(tmp_path)

    def found(*rows):
        boxes, scores, class_ids = zip(*rows, strict=True)
        return Detections(np.float32(boxes), np.float32(scores), np.array(class_ids), NAMES)

    right = found((LEFT, 0.9, 0), (RIGHT, 0.9, 1))
    wrong = found((LEFT, 0.8, 1), (EMPTY, 0.7, 1), (RIGHT, 0.2, 1))  # a confusion, a false alarm, and a weak hit
    first = Predictions("<i>.onnx", dataset, "val", dataset.split("val"), [wrong, right], NAMES, 0.1)
    return first, replace(first, model="b.onnx", found=[right, right])


@pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not installed")
def test_the_page_shows_the_errors_offline_with_names_as_text(two, tmp_path):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        requests = []
        page.on("request", lambda request: requests.append(request.url))

        def rows(section):
            return [row.locator("th, td").all_text_contents() for row in page.locator(f"#{section} tbody tr").all()]

        page.goto(write_report(tmp_path / "one", two[0], conf=0.5).as_uri())
        assert page.inner_text("h1") == "<i>.onnx"
        assert rows("totals")[0][4:] == ["66.7", "50.0", "53.3", "2", "2", "2"]
        assert [[row[0], *row[3:]] for row in rows("classes")] == [
            ["dog", "33.3", "50.0", "1", "1", "2"],
            [ODD, "100.0", "50.0", "1", "1", "0"],
        ]
        assert rows("confusion") == [["dog", "1", "", "1"], [ODD, "1", "1", ""], ["background", "1", "", ""]]
        assert [row[:2] for row in rows("object-size")] == [["small", "2"], ["medium", "2"], ["large", "0"]]
        assert page.locator("#worst-images figcaption b").all_text_contents() == ["a&b.png"]
        assert page.locator(".photo .miss text").all_text_contents() == ["dog", ODD]
        assert page.locator(".photo .alarm text").all_text_contents() == ["dog 0.70", "dog 0.80"]
        picture = page.locator(".photo image").evaluate("x => x.getBBox().width")
        assert page.locator(".photo .miss rect").first.evaluate("x => x.getBBox().x") == picture / 2

        page.goto(write_report(tmp_path / "two", *two, conf=0.5).as_uri())
        assert rows("totals")[2][-3:] == ["+2", "-2", "-2"]
        assert rows("classes")[0][-6:] == ["1", "2", "1", "0", "2", "0"]
        assert page.locator("#differences figcaption b").all_text_contents() == ["A: a&b.png", "B: a&b.png"]
    assert [url for url in requests if not url.startswith("data:") and not url.endswith("report.html")] == []


def test_no_name_becomes_markup(two, tmp_path):
    page = write_report(tmp_path, *two).read_text(encoding="ascii")
    assert "&lt;b&gt;cat" in page and "<b>cat" not in page and "<i>" not in page


def test_what_was_not_measured_is_refused(two, tmp_path):
    with pytest.raises(YoloError, match=r"0\.05 was not measured"):
        write_report(tmp_path, two[0], conf=0.05)
    with pytest.raises(YoloError, match="differ in their images"):
        write_report(tmp_path, two[0], replace(two[1], samples=two[1].samples[::-1]))
