"""Boxes, rotations, poses and cameras, in NumPy."""
