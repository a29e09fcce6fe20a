import functools
import json
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import av
import pytest
from PIL import Image

from support import frame, invoke, run
from yolo_runtime import Detector
from yolo_runtime.cli import main
from yolo_runtime.frames import Failure
from yolo_runtime.jobs import Filter, detect_all
from yolo_runtime.jobs.inputs import list_sources


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["in/a.PNG", "in/b é.jpg", "in/deep/a.PNG", "other/a.png"]):
        Path(name).parent.mkdir(exist_ok=True)
        Image.fromarray(frame(seed)).save(name)
    Path("in/._a.PNG").write_text("macOS keeps metadata here")
    Path("in/notes.txt").write_text("not an image")


def lines(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def test_folders_and_globs_give_json_in_order_and_drawings_that_never_collide(small_onnx, photos):
    Path("out.jsonl").write_text("old\n" * 9)
    assert invoke(main, small_onnx, "in", "oth*/*.png", "--json", "out.jsonl", "--draw", "out").exit_code == 0
    assert [line["source"] for line in lines("out.jsonl")] == ["in/a.PNG", "in/b é.jpg", "in/deep/a.PNG", "other/a.png"]
    assert lines("out.jsonl")[0] == {
        "source": "in/a.PNG",
        "frame": 0,
        "time": None,
        "width": 160,
        "height": 120,
        "detections": Detector(small_onnx)(frame(0)).records(),
    }
    assert lines("out.jsonl")[0]["detections"][0].keys() == {"box", "score", "class_id", "name"}
    assert sorted(str(path) for path in Path("out").rglob("*.*")) == [
        "out/a-2.png",
        "out/a.PNG",
        "out/b é.jpg",
        "out/deep/a.PNG",
    ]


def test_an_unreadable_file_is_reported_and_the_rest_finished(small_onnx, photos):
    Path("in/b.jpg").write_text("broken")
    done = invoke(main, small_onnx, "in", "--json", "out.jsonl")
    assert (done.exit_code, len(lines("out.jsonl"))) == (1, 3)
    assert "in/b.jpg: not an image" in done.stderr
    failed = [isinstance(result, Failure) for result in detect_all(Detector(small_onnx), "in")]
    assert failed == [False, False, True, False]


def test_a_second_run_leaves_its_own_drawings_out(small_onnx, photos):
    with av.open("clip.mp4", "w") as container:
        stream = container.add_stream("h264", width=160, height=120)
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(frame())), *stream.encode()])
    first, second = (invoke(main, small_onnx, ".", "--draw", "out", "--json", "-") for _ in range(2))
    assert second.exit_code == 0 and second.stdout == first.stdout
    assert len(first.stdout.splitlines()) == len(list(Path("out").rglob("*.*"))) == 5


def test_options_reach_the_detector(small_onnx, photos):
    detector = Detector(small_onnx, threads=1)

    def found(*options):
        done = invoke(main, small_onnx, "in/a.PNG", "--json", "-", "--conf", 0.1, *options)
        return [one["score"] for one in json.loads(done.stdout)["detections"]]

    plain = found()
    assert plain != found("--agnostic") == pytest.approx(detector(frame(), 0.1, agnostic=True).scores, abs=1e-5)
    assert plain != found("--tile") == pytest.approx(detector.tiled(frame(), 0.1).scores, abs=1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["in", "--draw", "in"], "also an input"),
        (["in", "--json", "other/a.png"], "in place of an image"),
        (["in", "missing.jpg", "--json", "kept.jsonl"], "no such file"),
        (["in/notes.txt", "--json", "kept.jsonl"], "notes.txt"),
        (["in", "--json", "kept.jsonl", "--classes", "cat"], "no class 'cat'"),
        (["in", "--json", "kept.jsonl", "--conf", "25"], "fraction"),
        (["in", "--json", "kept.jsonl", "--every", "0"], "1 or more"),
        (["in", "--draw", "in/deep"], "also an input"),
        (["in", "--parquet", "out"], "needs --ray"),
    ],
)
def test_a_refusal_is_one_line_and_damages_nothing(small_onnx, photos, arguments, message):
    Path("kept.jsonl").write_text("earlier")
    before = {path: path.read_bytes() for path in Path().rglob("*.*")}
    done = invoke(main, small_onnx, *arguments)
    assert done.exit_code == 1 and message in done.stderr and len(done.stderr.splitlines()) == 1
    assert {path: path.read_bytes() for path in Path().rglob("*.*")} == before


def test_the_class_filter_takes_names_and_ids(small_onnx, photos):
    detector = Detector(small_onnx, bgr=True, max_detections=20)  # files are RGB, whatever arrays are
    (result,) = detect_all(detector, "in/a.PNG", Filter(conf=0.02, classes=["Square ", 2]))
    every = detector("in/a.PNG", conf=0.02)
    wanted = every.scores[every.class_ids > 0].tolist()
    assert set(result.found.names) == {"square", "triangle"}
    assert result.found.scores[: len(wanted)].tolist() == pytest.approx(wanted, abs=1e-6)
    assert every.capped and len(result.found) > len(wanted)  # circles no longer use up the cap


def test_classes_may_be_given_more_than_once(small_onnx, photos):
    printed = invoke(main, small_onnx, "in/a.PNG", "--conf", 0.02, "--classes", "circle", "--classes", "square").stdout
    assert "circle" in printed and "square" in printed and "triangle" not in printed


def test_a_photo_with_a_videos_extension_is_still_a_photo(photos):
    shutil.copy("in/a.PNG", "a.mp4")
    assert [(source.kind, source.name) for source in list_sources(["a.mp4", "0"])] == [
        ("image", "a.png"),
        ("camera", "camera.mp4"),
    ]


def test_a_urls_secrets_stay_out_of_results_and_file_names():
    sources = list_sources(f"rtsp://admin:secret@127.0.0.1:554/../live?token=a@secret&channel={n}" for n in (1, 2))
    assert [(source.label, source.name) for source in sources] == [
        ("rtsp://127.0.0.1:554/../live#1", "live.mp4"),
        ("rtsp://127.0.0.1:554/../live#2", "live-2.mp4"),
    ]
    assert "secret" not in repr(sources)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_leaves_valid_output(small_onnx, photos, stop):
    command = [Path(sys.executable).with_name("yolo-detect"), small_onnx, *["other"] * 3000]
    command += ["--json", "out.jsonl", "--coco", "out.json", "--draw", "out"]
    heed_ctrl_c = functools.partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a background job ignores it
    with subprocess.Popen(command, preexec_fn=heed_ctrl_c) as process:
        while not Path("out/a-3.png").exists() and process.poll() is None:
            time.sleep(0.02)
        process.send_signal(stop)
    assert process.returncode == 130
    assert 3 <= len(lines("out.jsonl")) == len(list(Path("out").iterdir())) < 3000
    assert len(json.loads(Path("out.json").read_text())) == sum(len(line["detections"]) for line in lines("out.jsonl"))


def test_a_name_that_the_terminal_cannot_show_is_escaped(small_onnx, photos):
    assert run("yolo-detect", small_onnx, "in", env={"PYTHONIOENCODING": "ascii"}).stdout.count("b \\xe9.jpg") == 1


def test_with_no_output_it_prints_a_summary(small_onnx, photos):
    assert invoke(main, small_onnx, "in/a.PNG", "--conf", 1).stdout == "in/a.PNG: nothing found\n"
