"""Receives and buffers the camera topics, and selects the messages of one frame."""
