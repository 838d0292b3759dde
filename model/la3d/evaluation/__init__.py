"""Runs a model over annotated datasets, and scores its predictions."""
