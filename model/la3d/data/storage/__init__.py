"""Streaming and resumable file access for large datasets."""
