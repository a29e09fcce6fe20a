"""Exporting seeded architectures, for when no model is given."""

from pathlib import Path

from PIL import Image

from yolo_export.export import export_onnx
from yolo_export.options import ExportOptions
from yolo_runtime.choices import Precision, Provider
from yolo_runtime.engines.providers import PROVIDERS
from yolov3.cfg.architectures import architecture
from yolov3.synthetic.seeded import seeded_model
from yolov3.synthetic.shapes import draw_shapes

CALIBRATION_IMAGES = 18


def export_seeded(
    folder: Path, name: str, size: tuple[int, int], classes: int, precision: Precision, provider: Provider
) -> Path:
    """Seeded weights have no accuracy to lose, so int8 gets every layer, as trained models of these shapes do."""
    model = seeded_model(architecture(name, classes).with_size(size).with_net(letter_box=1))
    images = folder / "calibration" if precision == "int8" else None
    if images:
        images.mkdir(exist_ok=True)
        for seed in range(CALIBRATION_IMAGES):
            Image.fromarray(draw_shapes(100 + seed, *size)[0]).save(images / f"{seed}.png")
    options = ExportOptions(precision, PROVIDERS[provider].target, calibrate=images, max_drop=100)
    return export_onnx(model, folder / f"{name}.onnx", options).path
