"""The parts of the node that exist only for RViz."""
