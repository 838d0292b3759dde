"""From a phrase or a click to 2D boxes."""
