"""From PyTorch to the file's graph: tracing, the rewrites for each target, and assembly."""
