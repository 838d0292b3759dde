"""Example clients of the node."""
