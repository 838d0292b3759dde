"""Greedy, grammar-constrained decoding over a KV cache."""
