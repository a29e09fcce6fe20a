"""The parts of one update: targets made on the host, the loss, Muon, and replaying it all as a CUDA graph."""

from typing import Literal

LossName = Literal["iou", "darknet", "mse"]
