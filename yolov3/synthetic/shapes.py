"""Seeded pictures of shapes with exact labels: the demo's dataset, and frames for checks and benchmarks."""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from yolo_runtime.images import Pixels
from yolo_runtime.support.files import write_text

NAMES = ("circle", "square", "triangle")


def draw_shapes(seed: int, width: int, height: int) -> tuple[Pixels, list[tuple[int, int, int, int, int]]]:
    """A mottled frame with a few shapes, and the (class id, x1, y1, x2, y2) of each."""
    rng = np.random.default_rng(seed)
    blotches = rng.integers(0, 140, (6, 8, 3), np.uint8)
    specks = rng.integers(0, 256, (96, 128, 3), np.uint8)
    ground = Image.fromarray(blotches).resize((width, height), Image.Resampling.BICUBIC)
    grain = Image.fromarray(specks).resize((width, height), Image.Resampling.BILINEAR)
    image = Image.blend(ground, grain, 0.15)
    pen = ImageDraw.Draw(image)
    labels: list[tuple[int, int, int, int, int]] = []
    for _ in range(rng.integers(3, 9)):
        side = max(1, int(min(width, height) * rng.uniform(0.12, 0.4)))
        x = int(rng.integers(width - side + 1))
        y = int(rng.integers(height - side + 1))
        if any(x < x2 and x1 < x + side and y < y2 and y1 < y + side for _, x1, y1, x2, y2 in labels):
            continue
        kind = int(rng.integers(len(NAMES)))
        colour = tuple(rng.permutation([255, *rng.integers(0, 256, 2)]).tolist())
        right = x + side - 1
        bottom = y + side - 1
        if NAMES[kind] == "triangle":
            pen.polygon([(x, bottom), (right, bottom), ((x + right) // 2, y)], colour)
        else:
            (pen.ellipse if NAMES[kind] == "circle" else pen.rectangle)((x, y, right, bottom), colour)
        labels.append((kind, x, y, x + side, y + side))
    return np.asarray(image), labels


def write_shapes(folder: Path, train: int = 400, val: int = 40, width: int = 320, height: int = 240) -> Path:
    """Write a YOLO-format dataset, and return its data.yaml."""
    for seed in range(train + val):
        split = "train" if seed < train else "val"
        frame, labels = draw_shapes(seed, width, height)
        for kind in ("images", "labels"):
            (folder / kind / split).mkdir(parents=True, exist_ok=True)
        Image.fromarray(frame).save(folder / "images" / split / f"{seed:04}.jpg", quality=92)
        lines = (
            f"{kind} {(x1 + x2) / 2 / width} {(y1 + y2) / 2 / height} {(x2 - x1) / width} {(y2 - y1) / height}\n"
            for kind, x1, y1, x2, y2 in labels
        )
        (folder / "labels" / split / f"{seed:04}.txt").write_text("".join(lines))
    write_text(folder / "data.yaml", f"train: images/train\nval: images/val\nnames: [{', '.join(NAMES)}]\n")
    return folder / "data.yaml"


if __name__ == "__main__":
    print(f"wrote {write_shapes(Path(sys.argv[1]))}")
