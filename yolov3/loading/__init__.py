"""The files that a model comes from: .weights, .pth, .h5, official downloads and run folders."""
