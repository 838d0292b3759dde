"""From a 2D box to a 3D box."""
