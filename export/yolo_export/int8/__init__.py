"""Quantising a network within a budget of lost accuracy."""
