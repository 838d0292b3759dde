"""VLM training on packed conversations."""
