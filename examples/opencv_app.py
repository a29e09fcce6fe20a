"""Embedding the detector in an OpenCV app: python opencv_app.py MODEL VIDEO"""

import sys

import cv2

from yolo_runtime import Detector

detector = Detector(sys.argv[1], bgr=True)  # build it once; OpenCV's frames are BGR
capture = cv2.VideoCapture(sys.argv[2])
while (frame := capture.read()[1]) is not None:
    found = detector(frame, conf=0.25)
    for box, score, name in zip(found.boxes, found.scores, found.names, strict=True):
        print(name, f"{score:.2f}", *box.round().astype(int))
