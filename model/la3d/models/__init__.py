"""The models that the decoding loop runs, and their loading."""
