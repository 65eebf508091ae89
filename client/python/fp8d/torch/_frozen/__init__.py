"""Weights that need no gradient, kept as FP8 alone."""
