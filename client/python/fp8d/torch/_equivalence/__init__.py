"""Finds out whether the kernels would do just what the plain module does."""
