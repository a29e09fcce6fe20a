"""Tracing a Darknet model to one verified ONNX file.

Importing the package loads nothing heavy: `yolo_export.export`, `.parity` and `.inspection` hold the functions.
"""
