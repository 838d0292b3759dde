"""Converts annotations to training conversations."""
