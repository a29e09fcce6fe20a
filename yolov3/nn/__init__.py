"""The network in PyTorch, with the fit before it, and the decoding and NMS after it."""
