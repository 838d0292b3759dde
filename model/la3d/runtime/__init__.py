"""Devices, precisions and CUDA graphs."""
