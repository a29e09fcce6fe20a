"""The `yolo-train` and `yolo-eval` commands."""
