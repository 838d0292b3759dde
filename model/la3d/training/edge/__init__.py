"""Training and fine-tuning of the `edge` model."""
