"""Checks that need a real GPU. `make gpu-check` runs them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import assert_same, frame
from yolo_export.parity import verify
from yolo_runtime import Detector
from yolo_runtime.engines.diagnosis import problem
from yolo_runtime.engines.hot_shapes import REPEATS
from yolov3.training.runs import train
from yolov3.training.settings import Settings

pytestmark = pytest.mark.skipif(bool(problem("cuda")), reason="CUDA does not work here")
# Two sizes, each often enough to be captured, and never the same picture twice.
FRAMES = [frame(seed, *size) for seed, size in enumerate([(1280, 720), (333, 500)] * 2 * REPEATS)]


@pytest.fixture(scope="module")
def detector(exported):
    return Detector(exported(target="cuda", precision="fp32"), "cuda")


@pytest.mark.parametrize("conf", [0.25, 0.0005], ids=["exact", "finished on the host"])
def test_different_frames_and_sizes_match_pytorch(detector, small, conf):
    for one in FRAMES:
        assert_same(detector(one, conf, 0.1), small.detect(one, conf, 0.1), px=0.5, score=1e-3)


def test_batches_streams_and_threads_give_the_answers_of_single_calls(detector):
    singles = [detector(one) for one in FRAMES]
    with ThreadPoolExecutor(8) as pool:
        results = [list(pool.map(detector, FRAMES)), list(detector.stream(FRAMES))]
    for several in (*results, *(detector.batch(FRAMES) for _ in range(REPEATS + 1))):
        for found, single in zip(several, singles, strict=True):
            assert_same(found, single, px=0.5, score=1e-3)


def test_frames_already_on_the_gpu(detector):
    for one in (*FRAMES, frame(0, 77, 55)):
        assert_same(detector(torch.tensor(one, device="cuda")), detector(one), px=0.5, score=1e-3)


@pytest.mark.parametrize(
    ("target", "precision", "provider"),
    [("cuda", "fp16", "cuda"), ("cpu", "fp32", "cuda"), ("tensorrt", "fp16", "tensorrt")],
)
def test_other_files_pass_the_parity_check(exported, small, target, precision, provider):
    if fault := problem(provider):
        pytest.skip(fault)
    parity = verify(exported(target=target, precision=precision), small, provider=provider, frames=FRAMES)
    assert parity.passed, parity


def test_a_short_cuda_run_learns(shapes, small_cfg_file, tmp_path):
    pytest.importorskip("faster_coco_eval")
    settings = Settings(str(shapes), str(small_cfg_file), epochs=30, batch=8, device="cuda", workers=2)
    assert list(train(settings, tmp_path / "run"))[-1].scores.ap50 > 0.6
