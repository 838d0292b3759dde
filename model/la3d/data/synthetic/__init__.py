"""Synthetic scenes with exact labels."""

from pathlib import Path

DEFAULT_ASSET_DIRECTORY = Path("/usr/share/sweethome3d/furniture")
