"""The default model: frozen encoders ground a query in 2D, and a small decoder lifts it to 3D."""
