"""Vision-language models from `transformers`."""
