"""The examples that build on other libraries, run as written."""

import io
import runpy
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import av
import httpx
import numpy as np
import pytest
import uvicorn
from PIL import Image

from support import ROOT, frame
from yolo_runtime import Detector
from yolov3.synthetic.shapes import draw_shapes


@pytest.fixture
def service(small_onnx, monkeypatch):
    monkeypatch.setenv("MODEL", str(small_onnx))
    app = runpy.run_path(str(ROOT / "examples/http_service.py"))["app"]
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=address, trust_env=False, timeout=60) as client:
            yield client
        server.should_exit = True
        thread.join()


def jpeg(seed):
    file = io.BytesIO()
    Image.fromarray(frame(seed, 160 + seed)).save(file, "JPEG")
    return file.getvalue()


def test_the_service_gives_32_clients_at_once_the_serial_answers(service, small_onnx):
    uploads = [jpeg(seed) for seed in range(32)]
    together = threading.Barrier(32)

    def post(upload):
        together.wait()
        return service.post("/detect?conf=0.1", content=upload).json()

    with ThreadPoolExecutor(32) as clients:
        answers = list(clients.map(post, uploads))
    detector = Detector(small_onnx)
    assert answers == [detector(upload, 0.1).records() for upload in uploads]
    assert all(answers)


def test_the_service_refuses_bad_requests_and_goes_on(service):
    for damaged in (b"", b"/etc/hostname", jpeg(0)[:1500]):
        assert service.post("/detect", content=damaged).status_code == 422
    assert "fraction" in service.post("/detect?conf=25", content=jpeg(0)).json()["detail"]
    assert service.post("/detect", content=bytes(33 << 20)).status_code == 413
    assert service.post("/detect", content=jpeg(0)).status_code == 200


def test_shapes_that_cross_the_line_are_counted_once_and_in_their_direction(shapes_onnx, tmp_path, monkeypatch, capsys):
    pytest.importorskip("trackers", reason="needs pip install --no-deps trackers")
    picture, labels = draw_shapes(3, 128, 96)
    scene = np.pad(picture, ((0, 0), (128, 128), (0, 0)), constant_values=70)
    with av.open(str(tmp_path / "pan.mp4"), "w") as container:
        stream = container.add_stream("h264", 25, width=128, height=96, options={"crf": "5"})
        for left in range(40, 217, 3):  # the picture slides from right to left, past the middle
            container.mux(stream.encode(av.VideoFrame.from_ndarray(scene[:, left : left + 128].copy())))
        container.mux(stream.encode())
    upwards = ["64", "96", "64", "0"]
    monkeypatch.setattr(sys, "argv", ["count_line.py", str(shapes_onnx), str(tmp_path / "pan.mp4"), *upwards])
    runpy.run_path(str(ROOT / "examples/count_line.py"))
    assert capsys.readouterr().out.splitlines()[-1] == f"{len(labels)} in, 0 out"
