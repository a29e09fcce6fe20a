"""Training Darknet networks. `yolov3.training.runs.train` runs the `Settings` of `yolov3.training.settings`."""
