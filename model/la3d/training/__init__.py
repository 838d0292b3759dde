"""Training recipes and the trainers of both model types."""
