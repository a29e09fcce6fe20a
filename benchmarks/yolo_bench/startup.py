"""Start-up time and peak memory, each contender in a process of its own."""

import json
import pickle
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path

from yolo_bench.setup import Setup
from yolo_runtime.detections import CONF
from yolo_runtime.images import Pixels


def measure_startup(name: str, setup: Setup, frames: Sequence[Pixels]) -> dict[str, float]:
    """From starting Python to the first boxes."""
    request, began = pickle.dumps((name, setup, frames)), time.time()
    answer = subprocess.run([sys.executable, "-m", __name__], input=request, capture_output=True, check=False)
    if answer.returncode:
        return {}
    ended, peak = json.loads(answer.stdout.splitlines()[-1])
    return {"startup_s": round(ended - began, 2)} | ({"peak_mb": round(peak)} if peak else {})


def peak_megabytes() -> float | None:
    """This process's own peak, which only Linux tells apart from its parent's."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else None


if __name__ == "__main__":
    from yolo_bench.contenders import CONTENDERS

    name, setup, frames = pickle.load(sys.stdin.buffer)  # from the parent process above, never from a file
    CONTENDERS[name](setup)(frames, CONF)
    print(json.dumps([time.time(), peak_megabytes()]))
