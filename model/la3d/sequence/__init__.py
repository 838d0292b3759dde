"""Chain-of-Sight sequences: their layout, grammar and token formats."""
