"""Takes a model into FP8, and out again."""
