import json

import pytest

from support import DATA, invoke, needs_data, run
from yolov3.cli.evaluate import main


def test_the_exported_run_scores_what_pytorch_does(shapes_run, shapes_onnx, shapes, tmp_path):
    for name, model in (("run", shapes_run), ("onnx", shapes_onnx)):
        done = invoke(main, model, shapes, "--json", tmp_path / name, "--plot", tmp_path / "curves.png")
        assert "triangle" in done.stdout and "best F1" in done.stdout
    ours, theirs = (json.loads((tmp_path / name).read_text()) for name in ("run", "onnx"))
    assert [ours[key] for key in ("ap", "ap50", "ap75")] == pytest.approx(
        [theirs[key] for key in ("ap", "ap50", "ap75")], abs=1e-3
    )
    assert (tmp_path / "curves.png").stat().st_size > 10_000


@needs_data
def test_xl_keeps_its_accuracy_on_coco_and_yolo_eval_agrees_with_pycocotools(trained_onnx, tmp_path):
    from pycocotools.coco import COCO
    from pycocotools.cocoeval import COCOeval

    model = trained_onnx("yolo-fastest-1.1-xl")
    run("yolo-detect", model, DATA / "coco/val", "--conf", 0.005, "--coco", tmp_path / "found.json")
    truth = COCO(DATA / "coco/val.json")
    judge = COCOeval(truth, truth.loadRes(str(tmp_path / "found.json")), "bbox")
    judge.evaluate()
    judge.accumulate()
    judge.summarize()
    assert judge.stats[1] >= 0.39
    invoke(main, model, DATA / "coco", "--json", tmp_path / "scores.json")
    scores = json.loads((tmp_path / "scores.json").read_text())
    assert [scores["ap"], scores["ap50"], scores["ap75"]] == pytest.approx(judge.stats[:3], abs=1e-4)
