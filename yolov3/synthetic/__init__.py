"""Seeded weights and generated pictures, for checks, benchmarks and the demo."""
