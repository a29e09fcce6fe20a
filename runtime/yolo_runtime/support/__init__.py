"""Plumbing that knows nothing of detection: files, threads, the heap and commands."""
