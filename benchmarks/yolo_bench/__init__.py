"""Timing an exported file beside its peers, frame to boxes."""
