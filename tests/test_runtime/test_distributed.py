"""A real local Ray, on loopback with usage reporting off."""

import json
import os
import signal

import pyarrow.parquet
import pytest
from PIL import Image

from support import frame, run
from yolo_runtime import Detector, YoloError
from yolo_runtime.jobs import Result, detect_all


@pytest.fixture
def photos(tmp_path):
    (tmp_path / "in").mkdir()
    for name in ("_DSC0001.JPG", "what?.jpg", "50% #1;a.jpg", ".hidden.jpg"):
        Image.fromarray(frame()).save(tmp_path / "in" / name)
    for seed in range(45):
        Image.fromarray(frame(seed)).save(tmp_path / "in" / f"{seed}.{'PNG' if seed % 2 else 'jpg'}")
    return tmp_path / "in"


def single_process(model, folder):
    results = detect_all(Detector(model, "cpu", threads=1), folder)
    return {result.frame.source.label: result.found.records() for result in results if isinstance(result, Result)}


def test_the_command_writes_the_single_process_results(small_onnx, photos, tmp_path):
    (photos / "broken.jpg").write_text("broken")
    done = run("yolo-detect", small_onnx, photos, "--ray", "--json", tmp_path / "out", timeout=200)
    assert done.returncode == 1 and "broken.jpg: not an image" in done.stderr, done.stderr
    rows = [json.loads(line) for path in (tmp_path / "out").iterdir() for line in path.read_text().splitlines()]
    assert {(row["width"], row["height"]) for row in rows if not row["error"]} == {(160, 120)}
    assert {row["source"]: row["detections"] for row in rows if not row["error"]} == single_process(small_onnx, photos)


def test_a_killed_worker_loses_no_image(small_onnx, photos, tmp_path, monkeypatch):
    from yolo_runtime import distributed

    marker = tmp_path / "killed"
    home = os.environ["HOME"]

    class Mortal(distributed._Worker):
        def _row(self, path, content):
            assert os.environ["HOME"] == home  # where a bucket's credentials are
            if path.endswith("/41.PNG") and not marker.exists():
                marker.touch()
                os.kill(os.getpid(), signal.SIGKILL)
            return super()._row(path, content)

    Mortal.__module__ = "__main__"  # so that it travels by value
    monkeypatch.setattr(distributed, "_Worker", Mortal)
    try:
        results = distributed.detect_on_ray(small_onnx, [photos.as_uri()], provider="cpu")  # listed as a bucket is
        assert os.environ["HOME"] == home
        assert distributed.ray.util.get_node_ip_address() == "127.0.0.1"
        assert distributed.write_results(results, str(tmp_path / "out"), parquet=True) == []
        with pytest.raises(YoloError, match="already exists"):
            distributed.write_results(results, str(tmp_path / "out"), parquet=True)
    finally:
        distributed.ray.shutdown()
    rows = pyarrow.parquet.read_table(tmp_path / "out").to_pylist()
    assert marker.exists() and len(rows) == 48
    assert {row["source"]: row["detections"] for row in rows} == single_process(small_onnx, photos)
