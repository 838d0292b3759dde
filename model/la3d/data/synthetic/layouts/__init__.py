"""Object placement for each type of scene."""
