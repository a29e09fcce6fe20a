"""Darknet files, the network in PyTorch, decoding, datasets and training.

Importing the package loads nothing heavy: import the module you need, such as `yolov3.sources`.
"""
