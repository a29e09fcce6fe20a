import functools
import hashlib
import struct
import threading
from contextlib import suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from support import NAMES, ROOT, SMALL, frame
from yolo_runtime import YoloError
from yolov3.cfg import parse_cfg
from yolov3.cfg.architectures import architecture
from yolov3.loading import official
from yolov3.loading.weights import checksum, write_weights
from yolov3.nn.network import Darknet
from yolov3.sources import load_model, save_darknet

FIXTURES = ROOT / "tests" / "fixtures"
FLOATS = parse_cfg(SMALL, "").floats
HEADER = struct.pack("<3iQ", 0, 2, 5, 7)
BODY = np.full(FLOATS, 0.5, "<f4").tobytes()


@pytest.fixture
def load(tmp_path, small_cfg_file):
    def load(content, **options):
        (tmp_path / "a.weights").write_bytes(content)
        return load_model(small_cfg_file, tmp_path / "a.weights", **options)

    return load


@pytest.mark.parametrize(
    ("header", "letterbox", "fill"),
    [
        (struct.pack("<3iQ", 0, 2, 5, 7), False, 0.5),
        (struct.pack("<3iQ", 0, 2, 0, 7), True, 0.5),
        (struct.pack("<4i", 0, 1, 0, 7), False, 0.5),
        (struct.pack("<5i", 0, 0, 0, 7, 0), True, 0),
    ],
)
def test_each_header_aligns_the_floats_and_chooses_the_fit(load, header, letterbox, fill):
    model = load(header + np.arange(FLOATS, dtype="<f4").tobytes())
    first = model.network.blocks[0]
    norm = first.norm
    assert [norm.bias[0], norm.weight[0], norm.running_mean[0], norm.running_var[0]] == [0, 8, 16, 24]
    assert first.conv.weight.flatten()[:2].tolist() == [32, 33]
    assert (model.fit.letterbox, model.fit.fill, model.seen) == (letterbox, fill, 7)


@pytest.mark.parametrize("version", [(0, 2, 5), (0, 1, 0)])
def test_written_weights_read_back(small, small_cfg_file, tmp_path, version):
    write_weights(tmp_path / "w", small.network, version=version)
    assert checksum(load_model(small_cfg_file, tmp_path / "w").network) == checksum(small.network)


def test_darknet_files_keep_the_fit_and_the_names(small, tmp_path):
    cfg, weights, _ = save_darknet(small, tmp_path / "v1.1")
    again = load_model(cfg, weights)
    assert (cfg.name, again.fit, again.names) == ("v1.1.cfg", small.fit, NAMES)
    with pytest.raises(YoloError, match="also an input"):
        save_darknet(again, tmp_path / "v1.1.weights", force=True)


@pytest.mark.parametrize("suffix", [".cfg", ".weights", ".names"])
def test_darknet_files_replace_others_only_by_force(small, tmp_path, suffix):
    earlier = tmp_path / f"birds{suffix}"
    earlier.write_text("a week of work")
    with pytest.raises(YoloError, match=f"birds{suffix}: it already exists"):
        save_darknet(small, tmp_path / "birds")
    assert list(tmp_path.iterdir()) == [earlier] and earlier.read_text() == "a week of work"
    cfg, weights, _ = save_darknet(small, tmp_path / "birds", force=True)
    assert checksum(load_model(cfg, weights).network) == checksum(small.network)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (HEADER + BODY[:4000], "too short.*layer 2"),
        (HEADER + BODY + bytes(8), "too long"),
        (HEADER + BODY[:-1], "middle of a number"),
        (HEADER + BODY + bytes(4 * 2 * 3 * 33), "for 4 classes, but .* has 3"),
        (HEADER + BODY[:-4] + struct.pack("<f", float("nan")), "layer 18 holds NaN"),
        (HEADER + np.full(FLOATS, -1, "<f4").tobytes(), "negative variance"),
        (b"\n<!DOCTYPE html><title>404</title>", "HTML page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (SMALL.encode(), "not a Darknet weights file"),
        (b"", "too short"),
        (b"PK\x03\x04broken", "damaged"),
        (b"\x89HDFbroken", "damaged"),
    ],
    ids=range(12),
)
def test_bad_weights_are_refused_with_their_cause(load, content, message):
    with pytest.raises(YoloError, match=message):
        load(content)


def test_a_variance_that_rounded_to_under_zero_is_zero(load):
    floats = np.full(FLOATS, 0.5, "<f4")
    floats[24:26] = -7e-44, -1e-9
    assert load(HEADER + floats.tobytes()).network.blocks[0].norm.running_var[:3].tolist() == [0, 0, 0.5]


@given(
    start=st.sampled_from([b"", HEADER, bytes(20), b"PK\x03\x04", b"\x89HDF", b"\x80\x02\x8a\x0a"]),
    rest=st.binary(max_size=64),
    whole=st.booleans(),
)
def test_any_weights_file_is_read_or_refused(tmp_path_factory, small_cfg_file, start, rest, whole):
    path = tmp_path_factory.getbasetemp() / "fuzz.weights"
    path.write_bytes(start + rest + (BODY[len(rest) :] if whole else b""))
    with suppress(YoloError):
        assert all(array.isfinite().all() for array in load_model(small_cfg_file, path).network.parameters())


def test_wrong_names_sizes_and_order_are_refused(load, tmp_path, small_cfg_file):
    (tmp_path / "two.names").write_text("a\nb\n")
    with pytest.raises(YoloError, match="2 names, but the model has 3"):
        load(HEADER + BODY, names=tmp_path / "two.names")
    with pytest.raises(YoloError, match="use 96"):
        load(HEADER + BODY, size=100)
    with pytest.raises(YoloError, match="cfg, which goes first"):
        load_model(tmp_path / "a.weights", small_cfg_file)


def pytorch_yolov3_state(network):
    return {
        f"module_list.{index}.{kind}_{index}.{name}": value
        for index, block in network.blocks.items()
        for kind, module in (("conv", block.conv), ("batch_norm", block.norm))
        for name, value in (module.state_dict() if module else {}).items()
    }


def test_a_pth_brings_its_weights_anchors_and_padding(small, small_cfg_file, tmp_path):
    state = pytorch_yolov3_state(small.network)
    state["module_list.12.yolo_12.anchors"] = torch.tensor([[40.0, 41], [50, 51], [60, 61]])
    state["module_list.19.yolo_19.anchors"] = torch.tensor([[10.0, 11], [20, 21], [30, 31]])
    torch.save(state, tmp_path / "a.pth")
    model = load_model(small_cfg_file, tmp_path / "a.pth")
    assert checksum(model.network) == checksum(small.network)
    assert model.cfg.heads[1].anchors == ((10, 11), (20, 21), (30, 31))
    assert (model.fit.letterbox, model.fit.fill, model.cfg.layers[9].pad_with_zeros) == (True, 0, True)


def test_loading_a_pth_never_runs_its_code(small_cfg_file, tmp_path):
    class Payload:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"model": Payload()}, tmp_path / "a.pth")
    with pytest.raises(YoloError, match="run their code"):
        load_model(small_cfg_file, tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("cfg", "weights", "outputs"),
    [
        ("net.cfg", "weights.h5", "outputs.npz"),
        ("net.cfg", "model.h5", "outputs.npz"),
        ("depthwise.cfg", "depthwise.h5", "depthwise.npz"),
    ],
)
def test_an_h5_from_real_keras_gives_kerass_outputs(cfg, weights, outputs):
    model = load_model(FIXTURES / "keras" / cfg, FIXTURES / "keras" / weights)
    expected = np.load(FIXTURES / "keras" / outputs)
    for index, features in enumerate(model.maps(torch.from_numpy(expected["images"]))):
        np.testing.assert_allclose(features, expected[f"head_{index}"], atol=1e-4)


@pytest.fixture
def site(tmp_path, monkeypatch):
    """A local server in place of the official site."""
    folder = tmp_path / "site"
    folder.mkdir()
    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(SimpleHTTPRequestHandler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("YOLO_WEIGHTS_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(official, "cache_folder", lambda: tmp_path / "cache")
        yield folder
        server.shutdown()


def test_official_weights_are_fetched_once_with_their_names_and_mask(site, tmp_path, monkeypatch):
    weights = site / "yolov3-tiny.weights"
    write_weights(weights, Darknet(architecture("yolov3-tiny")), version=(0, 2, 0))
    with pytest.raises(YoloError, match="MD5"):
        load_model("yolov3-tiny")
    assert load_model("yolov3-tiny", weights).cfg.heads[1].mask == (0, 1, 2)

    monkeypatch.setitem(official.MD5, "yolov3-tiny", hashlib.md5(weights.read_bytes()).hexdigest())
    load_model("yolov3-tiny")
    (tmp_path / "tiny.cfg").write_text(str(architecture("yolov3-tiny")))
    assert load_model(tmp_path / "tiny.cfg", weights).cfg.heads[1].mask == (1, 2, 3)
    weights.unlink()
    model = load_model("yolov3-tiny")
    assert (model.cfg.heads[1].mask, model.names[16], model.fit.letterbox) == ((1, 2, 3), "dog", True)


def test_a_failed_download_is_refused_and_not_kept(site, tmp_path):
    with pytest.raises(YoloError, match="download failed"):
        load_model("yolov3")
    (site / "yolov3-spp.weights").write_text("<html>moved</html>")
    with pytest.raises(YoloError, match="18 bytes instead of 252,209,544"):
        load_model("yolov3-spp")
    assert not list((tmp_path / "cache").iterdir())


def test_an_architectures_name_takes_its_classes_from_the_weights(tmp_path):
    write_weights(tmp_path / "a.weights", Darknet(architecture("yolov3-tiny", 2)))
    (tmp_path / "anchors").write_text("1,2, 3,4, 5,6, 7,8, 9,10, 11,12")
    model = load_model("YOLOv3-tiny", tmp_path / "a.weights", anchors=tmp_path / "anchors")
    assert (model.names, model.cfg.heads[0].anchors[0]) == (("0", "1"), (7, 8))
    assert len(model.detect(frame(), conf=1)) == 0
