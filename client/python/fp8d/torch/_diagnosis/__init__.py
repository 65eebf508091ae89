"""Finds the layers that FP8 hurts, and the recipes that would mend them."""
