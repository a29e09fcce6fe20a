"""Run an exported YOLOv3 file: a frame goes in, and boxes in that frame's pixels come out."""

from yolo_runtime.detections import Detections
from yolo_runtime.detector import Detector
from yolo_runtime.errors import YoloError

__all__ = ["Detections", "Detector", "YoloError"]
