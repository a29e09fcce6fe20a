import csv
import functools
import itertools
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import SMALL, invoke, needs_data, run, trained_files
from yolo_runtime import YoloError
from yolov3.cfg.architectures import architecture
from yolov3.cfg.sections import section
from yolov3.cli.train import main
from yolov3.data.dataset import Sample
from yolov3.data.formats import load_dataset
from yolov3.loading.weights import boundaries, write_weights
from yolov3.nn.fit import Fit
from yolov3.nn.network import Darknet
from yolov3.sources import load_model
from yolov3.training import loop
from yolov3.training.anchors import cluster_anchors
from yolov3.training.augment import Augmentation, augment
from yolov3.training.batches import ImageCache
from yolov3.training.muon import levelled
from yolov3.training.recipes import Stage, darknet_schedule
from yolov3.training.runs import resume, train
from yolov3.training.settings import Settings
from yolov3.training.start import frozen_layers, starting_model
from yolov3.training.state import State


@pytest.fixture
def settings(shapes, small_cfg_file):
    return Settings(str(shapes), str(small_cfg_file), epochs=2, batch=8, device="cpu")


def metrics(folder):
    with (folder / "metrics.csv").open() as file:
        return list(csv.DictReader(file))


def test_the_default_recipe_learns_and_its_folder_is_complete(shapes_run):
    rows = metrics(shapes_run)
    assert float(rows[-1]["val/ap50"]) > 0.8
    assert {f"head1/{key}" for key in ("loss", "box", "conf", "cls", "cls_acc", "recall75", "conf_noobj")} < rows[
        0
    ].keys()
    files = "batches.jpg best.weights checkpoint.pt curves.png last.weights metrics.csv model.cfg model.names"
    assert sorted(path.name for path in shapes_run.iterdir()) == [
        *files.split(),
        "predictions.jpg",
        "settings.json",
        "tensorboard",
    ]
    assert load_model(shapes_run).fit.letterbox


@pytest.mark.parametrize(("recipe", "loss"), [("keras", None), ("darknet", None), ("default", "mse")])
def test_the_other_recipes_and_losses_learn(settings, tmp_path, recipe, loss):
    solver = "channels=3\nburn_in=10\nbatch=8\nsubdivisions=2\nlearning_rate=0.002"
    (tmp_path / "a.cfg").write_text(SMALL.replace("channels=3", solver) + "random=1")
    chosen = replace(settings, model=str(tmp_path / "a.cfg"), recipe=recipe, loss=loss, epochs=16)
    assert list(train(chosen, tmp_path / "run"))[-1].scores.ap50 > 0.1


def test_a_resumed_run_equals_an_unbroken_one(settings, tmp_path, monkeypatch):
    (tmp_path / "a.cfg").write_text(SMALL.replace("[route]\nlayers=-3", "[route]\nlayers=-3\n[dropout]"))
    settings = replace(settings, model=str(tmp_path / "a.cfg"))
    list(train(settings, tmp_path / "whole"))
    steps = train(settings, tmp_path / "broken")
    for progress in itertools.islice(steps, 9):
        monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0 if progress.step == 6 else 1e9)
    steps.close()
    assert [progress.step for progress in resume(tmp_path / "broken")] == list(range(8, 25))
    assert (tmp_path / "broken/last.weights").read_bytes() == (tmp_path / "whole/last.weights").read_bytes()
    assert list(resume(tmp_path / "broken")) == []


def test_workers_change_nothing_and_can_be_spawned(settings, tmp_path, monkeypatch):
    list(train(replace(settings, epochs=1), tmp_path / "alone"))
    spawning = functools.partial(torch.utils.data.DataLoader, multiprocessing_context="spawn")
    monkeypatch.setattr(torch.utils.data, "DataLoader", spawning)
    list(train(replace(settings, epochs=1, workers=1), tmp_path / "helped"))
    assert (tmp_path / "helped/last.weights").read_bytes() == (tmp_path / "alone/last.weights").read_bytes()


def test_ctrl_c_says_how_to_resume(settings, tmp_path):
    arguments = [settings.data, "--model", settings.model, "--epochs", "10000", "--out", tmp_path / "run"]
    with subprocess.Popen(
        [Path(sys.executable).with_name("yolo-train"), *arguments], stderr=subprocess.PIPE, text=True
    ) as process:
        next(line for line in process.stderr if "validation AP50" in line)
        process.send_signal(signal.SIGINT)
        assert "--resume" in process.stderr.read()
    assert process.returncode == 130
    assert next(resume(tmp_path / "run")).step > 100


def test_a_run_is_never_overwritten_or_resumed_with_other_settings(settings, shapes_run):
    with pytest.raises(YoloError, match="already exists"):
        next(train(settings, shapes_run))
    assert "keeps the run's epochs" in invoke(main, "--out", shapes_run, "--resume", "--epochs", 3).stderr
    assert "already finished" in invoke(main, settings.data, "--out", shapes_run, "--resume", "--epochs", 40).stderr


def test_a_non_finite_loss_stops_and_keeps_the_last_good_checkpoint(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 0)
    steps = train(settings, tmp_path / "run")
    next(steps)
    good = (tmp_path / "run/checkpoint.pt").read_bytes()
    monkeypatch.setattr(Fit, "normalise", lambda _, pixels: pixels * torch.nan)
    with pytest.raises(YoloError, match=r"not finite.*checkpoint is kept"):
        next(steps)
    assert (tmp_path / "run/checkpoint.pt").read_bytes() == good


def test_minutes_end_the_run_by_the_clock(settings, tmp_path, monkeypatch):
    monkeypatch.setattr(loop.Loop, "_seconds", property(lambda self: 10.0 * self.state.step))
    assert list(train(replace(settings, epochs=None, minutes=1), tmp_path / "run"))[-1].step == 6


def test_two_processes_train_one_model(settings, tmp_path):
    launch = "--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", 29611, "--no-python"
    command = Path(sys.executable).with_name("yolo-train"), settings.data, "--model", settings.model, "--device", "cpu"
    done = run("torchrun", *launch, *command, "--epochs", 20, "--batch", 8, "--out", tmp_path / "run", timeout=200)
    assert done.returncode == 0, done.stderr
    last = metrics(tmp_path / "run")[-1]
    assert (last["step"], last["images"]) == ("240", "1920")
    assert float(last["val/ap50"]) > 0.5
    assert done.stdout.count("wrote") == 1


@pytest.mark.parametrize(("freeze", "moved"), [("backbone", {8, 10, 11, 14, 17, 18}), ("all-but-heads", {11, 18})])
def test_freezing_keeps_weights_and_statistics(settings, shapes_run, tmp_path, freeze, moved):
    list(train(replace(settings, weights=str(shapes_run), freeze=freeze, epochs=1), tmp_path / "run"))
    before, after = (load_model(folder).network.blocks for folder in (shapes_run, tmp_path / "run"))
    assert {n for n in before if not all(map(torch.equal, before[n].arrays(), after[n].arrays()))} == moved


def test_the_backbones_are_kerass():
    assert max(frozen_layers(architecture("yolov3"), "backbone")) == 73
    assert frozen_layers(architecture("yolov3-tiny"), "backbone") == {0, 2, 4, 6, 8}


def test_whole_and_partial_weights_start_a_run_and_foreign_ones_do_not(settings, tmp_path, caplog):
    donor, path = Darknet(architecture("yolov3-tiny", 7)), tmp_path / "a.conv"
    write_weights(path, donor)
    whole, settings = path.read_bytes(), replace(settings, model="yolov3-tiny", weights=str(path))

    def taken():
        blocks = starting_model(settings, load_dataset(settings.data)).network.blocks
        return [n for n, block in blocks.items() if torch.equal(block.conv.weight, donor.blocks[n].conv.weight)]

    with caplog.at_level("INFO", "yolo"):
        assert taken() == [0, 2, 4, 6, 8, 10, 12, 13, 14, 18, 21]
    assert "skipped layers 15, 22" in caplog.text
    path.write_bytes(whole[:6_303_188])  # the length of yolov3-tiny.conv.11
    assert taken() == [0, 2, 4, 6, 8, 10]
    path.write_bytes(whole[: 20 + 4 * boundaries(architecture("yolov3"))[3]])
    with pytest.raises(YoloError, match="another network's"):
        taken()


@needs_data
def test_a_coco_model_fine_tunes_on_other_classes(settings):
    cfg, weights = map(str, trained_files("yolo-fastest-1.1-xl"))
    model = starting_model(replace(settings, model=cfg, weights=weights), load_dataset(settings.data))
    assert model.cfg.classes == 3
    assert torch.equal(model.network.blocks[0].conv.weight, load_model(cfg, weights).network.blocks[0].conv.weight)


@given(st.integers(0, 10_000))
def test_augmented_boxes_still_frame_their_objects(seed):
    pixels = np.zeros((100, 150, 3), np.uint8)  # half the sample's size, as the cache may keep it
    pixels[20:60, 30:80, 0] = 255
    sample = Sample(Path(), 300, 200, np.float32([[60, 40, 160, 120]]), np.array([2]), np.array([False]))
    how = Augmentation(scale=(0.6, 1.5), aspect=1.3, mosaic=0.5)
    picture, truths = augment(
        lambda: (sample, pixels), (128, 96), Fit(160, 160, True, 32, 0), how, np.random.default_rng(seed)
    )
    for class_id, *box in truths:
        x1, y1, x2, y2 = np.rint(box).astype(int)
        assert class_id == 2 and (picture[y1 + 1 : y2 - 1, x1 + 1 : x2 - 1, 0] > 127).all()
    area = ((truths[:, 3] - truths[:, 1]) * (truths[:, 4] - truths[:, 2])).sum()
    assert picture[..., 0].sum() / 255 >= 0.97 * area


def test_the_image_cache_is_bounded(shapes):
    cache = ImageCache(Fit(96, 96, True, 16), budget=100_000)
    for index, sample in enumerate(load_dataset(shapes).split("train")):
        assert cache.get(index, sample).shape == (96, 128, 3)
    assert len(cache._images) == 2


def test_clustering_finds_the_sizes():
    sizes = np.repeat([[10.0, 30], [60, 20], [150, 150]], 50, axis=0)
    np.testing.assert_allclose(cluster_anchors(sizes, 3), sizes[::50], rtol=0.05)


def test_darknets_schedule():
    schedule = darknet_schedule(section("net", burn_in=100, policy="steps", steps=(200, 300), scales=(0.1, 0.5)))
    assert [schedule(step - 1, 0) for step in (50, 100, 199, 200, 300)] == pytest.approx([1 / 16, 1, 1, 0.1, 0.05])
    with pytest.raises(YoloError, match="policy=sgdr"):
        darknet_schedule(section("net", policy="sgdr"))


def test_a_plateau_cuts_the_rate_and_then_stops():
    state, seen = State(), []
    for loss in [5, 4, 4, 4, 4, 3] + [3] * 10:
        state.watch_plateau(loss, Stage(cut_after=3, stop_after=10))
        seen.append((round(-np.log10(state.lr_cut)), state.finished))
    assert (seen[3:6], seen[-2:]) == ([(0, False), (1, False), (1, False)], [(4, False), (4, True)])


def test_levelling_keeps_the_directions_and_evens_the_singular_values():
    matrices = torch.randn(2, 16, 40, generator=torch.Generator().manual_seed(0)) * torch.linspace(0.2, 3, 16)[:, None]
    left, _, right = torch.linalg.svd(matrices, full_matrices=False)
    inner = left.mT @ levelled(matrices) @ right.mT
    assert (inner - torch.eye(16)).abs().max() < 0.4
