"""The benchmark's table, JSON and plot."""

import platform
import re
import sys
from collections.abc import Sequence
from datetime import date
from pathlib import Path
from typing import Any

import click

from yolo_bench.cases import Case
from yolo_bench.setup import OURS
from yolo_runtime.engines.diagnosis import installed_version
from yolo_runtime.engines.gpu import cudart
from yolo_runtime.support.commands import print_table
from yolo_runtime.support.threads import usable_cores

PACKAGES = [OURS, "onnxruntime", "onnxruntime-gpu", "torch", "opencv-python-headless", "opencv-python", "openvino"]
PACKAGES += ["nncf", "numpy", "tensorrt-cu13", "nvidia-cudnn-cu13"]
COLUMNS = {"p50_ms": "p50 ms", "p95_ms": "p95", "p99_ms": "p99", "images_per_second": "img/s", "detections": "boxes"}
COLUMNS |= {"same_boxes": "same", "startup_s": "start s", "peak_mb": "peak MB"}
FORMATS = {"images_per_second": ".1f", "detections": "d", "same_boxes": ".0%", "peak_mb": "d"}


def record(cases: Sequence[Case]) -> dict[str, Any]:
    ratios = [case["ratio_to_fastest_peer"] for case in cases if case["ratio_to_fastest_peer"]]
    cpuinfo = Path("/proc/cpuinfo")
    facts = dict(
        re.findall(r"^(model name|cpu family)\s*: (.*)", cpuinfo.read_text() if cpuinfo.exists() else "", re.M)
    )
    cpu = facts.get("model name", platform.processor()) + (
        f", family {facts['cpu family']}" if "cpu family" in facts else ""
    )
    gpu = cudart.device_identity(0) if any(case["provider"] in ("cuda", "tensorrt") for case in cases) else None
    return {
        "ratio_to_fastest_peer": min(ratios, default=None),
        "date": date.today().isoformat(),
        "hardware": {"cpu": cpu, "cores": usable_cores(), "gpu": gpu, "system": f"{sys.platform} {platform.machine()}"},
        "versions": {"python": platform.python_version()} | {n: v for n in PACKAGES if (v := installed_version(n))},
        "cases": list(cases),
    }


def title(case: Case) -> str:
    return f"{case['model']}, {case['precision']} on {case['provider']}, {case['frame']} frames, batch {case['batch']}"


def print_case(case: Case) -> None:
    click.echo(f"\n{title(case)}")
    rows = [
        (
            row["name"],
            row["input"],
            *(format(row[key], FORMATS.get(key, ".2f")) if key in row else "" for key in COLUMNS),
        )
        for row in case["rows"]
    ]
    print_table(("", "input", *COLUMNS.values()), rows, text_columns=2)
    fixed, same = case["ratio_to_fastest_peer"], case["ratio_at_same_input"]
    if fixed:
        aside = f"; {same:.2f}x with the peers at our reduced shape" if same and same != fixed else ""
        click.echo(f"{fixed:.2f}x the speed of the fastest peer{aside}")
    for name in {row["name"] for row in case["rows"] if row["same_boxes"] < 0.9 and case["precision"] != "int8"}:
        click.echo(f"{name} finds other boxes than we do; `yolo-export verify` checks ours against PyTorch")
    for name, reason in case["skipped"].items():
        click.echo(f"not run: {name} ({reason})")
    if "stream_images_per_second" in case:
        click.echo(f"Detector.stream: {case['stream_images_per_second']:.0f} images/s")
    if stages := case.get("stages"):
        parts = ", ".join(
            f"{key[:-3].replace('_', ' ')} {ms:.2f} ms" for key, ms in stages.items() if key.endswith("_ms")
        )
        click.echo(f"{parts}; {stages['outside_network']:.0%} outside the network")


def plot(path: Path, cases: Sequence[Case]) -> None:
    from matplotlib.figure import Figure

    from yolov3.plots import save_figure

    columns = min(2, len(cases))
    lines = -(-len(cases) // columns)
    figure = Figure(figsize=(6 * columns, 3 * lines), layout="constrained")
    for index, case in enumerate(cases, 1):
        rows, axes = sorted(case["rows"], key=lambda row: -row["p50_ms"]), figure.add_subplot(lines, columns, index)
        labels = [f"{row['name']}, {row['input']}" for row in rows]
        colours = ["#d9480f" if row["name"] == OURS else "#adb5bd" for row in rows]
        axes.bar_label(axes.barh(labels, [row["p50_ms"] for row in rows], color=colours), fmt="%.1f", padding=3, size=9)
        axes.set_title(title(case), size=10, loc="right", parse_math=False)
        axes.set_xlabel("frame to boxes, median ms (shorter is better)", size=9)
        axes.tick_params(labelsize=9)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.1)
    save_figure(path, figure)
