import io
import threading
import time
from fractions import Fraction
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import av
import numpy as np
import pytest
from PIL import Image

from support import DATA, frame, invoke, needs_data
from yolo_runtime import Detector
from yolo_runtime.cli import main
from yolo_runtime.frames import Failure
from yolo_runtime.jobs import detect_all

MILLISECONDS = [0, 40, 80, 200, 240, 500]


def write_video(path, rotation=0, options=None):
    """Unevenly timed frames that show `frame(n)` when played."""
    with av.open(str(path), "w", format="mp4", options=options) as container:
        stream = container.add_stream("h264", 25, options={"crf": "0"})
        stored = [np.ascontiguousarray(np.rot90(frame(n), -rotation // 90)) for n in range(len(MILLISECONDS))]
        stream.height, stream.width = stored[0].shape[:2]
        stream.pix_fmt, stream.codec_context.time_base = "yuv444p", Fraction(1, 1000)
        stream.set_display_rotation(rotation)
        for pixels, moment in zip(stored, MILLISECONDS, strict=True):
            picture = av.VideoFrame.from_ndarray(pixels)
            picture.pts, picture.time_base = moment, Fraction(1, 1000)
            container.mux(stream.encode(picture))
        container.mux(stream.encode())
    return path


@pytest.mark.parametrize("rotation", [0, 90, 180, -90])
def test_frames_come_upright_and_the_drawn_video_keeps_the_timing(small_onnx, tmp_path, rotation):
    path = write_video(tmp_path / "clip é.MOV", rotation)
    for index, result in enumerate(detect_all(Detector(small_onnx), path)):
        assert result.frame.index == index
        assert np.abs(result.frame.pixels.astype(int) - frame(index)).mean() < 2
    assert invoke(main, small_onnx, path, "--draw", tmp_path / "out").exit_code == 0
    with av.open(str(tmp_path / "out/clip é.mp4")) as container:
        shown = [(round(1000 * x.time), x.width, x.height, x.rotation) for x in container.decode(video=0)]
    assert shown == [(moment, 160, 120, 0) for moment in MILLISECONDS]


def test_a_broken_video_is_a_failure(small_onnx, tmp_path):
    (tmp_path / "cut.mp4").write_bytes(write_video(tmp_path / "a.mp4").read_bytes()[:3000])
    results = list(detect_all(Detector(small_onnx), tmp_path))
    assert [isinstance(result, Failure) for result in results] == [False] * 6 + [True]


def test_a_video_that_ends_early_is_a_failure(small_onnx, tmp_path):
    whole = write_video(tmp_path / "a.mp4", options={"movflags": "faststart"}).read_bytes()
    (tmp_path / "a.mp4").write_bytes(whole[: len(whole) // 3])
    assert isinstance(list(detect_all(Detector(small_onnx), tmp_path / "a.mp4"))[-1], Failure)


@needs_data
def test_cars_are_found_in_the_real_video(trained_onnx):
    results = list(detect_all(Detector(trained_onnx("yolo-fastest-1.1")), DATA / "video"))
    assert len(results) == 377
    assert sum("car" in result.found.names for result in results) >= 5


class Camera(BaseHTTPRequestHandler):
    """Sends 40 Motion JPEG frames and hangs up, twice. After that it is gone."""

    def do_GET(self):
        self.server.connections += 1
        if self.server.connections > 2:
            self.send_error(503)
            return
        self.send_response(200)
        self.send_header("Content-Type", "multipart/x-mixed-replace;boundary=frame")
        self.end_headers()
        for _ in range(40):
            jpeg = io.BytesIO()
            Image.new("RGB", (64, 48), "black" if self.server.connections == 1 else "white").save(jpeg, "JPEG")
            head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {jpeg.tell()}\r\n\r\n"
            self.wfile.write(head.encode() + jpeg.getvalue() + b"\r\n")
            time.sleep(0.01)

    def log_message(self, *_):
        pass


def test_a_live_stream_drops_stale_frames_and_reconnects(small_onnx, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), Camera) as server:
        server.connections, results = 0, []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for result in detect_all(
            Detector(small_onnx), f"http://me:secret@127.0.0.1:{server.server_port}/live", reconnect=1
        ):
            results.append(result)
            time.sleep(0.1)  # a reader ten times slower than the camera
        server.shutdown()
    *frames, lost = results
    assert len(frames) < 40 and frames[-1].frame.index == 79
    assert frames[-1].frame.pixels.mean() > 250
    assert "lost" in lost.message and "secret" not in lost.message + str(frames[0].record())
