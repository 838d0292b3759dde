"""Draws detections on images, and formats them as tables."""
