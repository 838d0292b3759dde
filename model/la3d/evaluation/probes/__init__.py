"""Measurements of a model beyond AP3D. docs/benchmarks.md has the commands."""
