"""The `fused` provider: the layers and weights of an fp16 file, on our own Triton kernels."""
