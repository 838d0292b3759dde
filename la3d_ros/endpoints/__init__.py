"""The topics and the action on which queries arrive."""
