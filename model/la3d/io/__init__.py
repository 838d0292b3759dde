"""Reads image and calibration files."""
