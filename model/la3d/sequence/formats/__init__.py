"""The token formats of a box."""
