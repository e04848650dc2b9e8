"""Numeric formats of weights and of the KV cache, and their packed layouts on a GPU."""
