"""Benchmarks of quality and speed. Run each from the repository root with `python -m`."""
