"""Times inference against a `transformers` baseline, for `la3d bench`."""
