"""The NVIDIA providers, and the streams and buffers that they share."""
