"""Labelled images in the formats that people keep them in. `yolov3.data.formats.load_dataset` reads them all."""
